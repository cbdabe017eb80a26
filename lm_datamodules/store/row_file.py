"""A table on disk: a best-fit packing, an order, or documents' scores.

It is all int64: a pair for each span, such as its start and stop, each row's first span and one more, then a
trailer.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from lm_datamodules.errors import StoreError
from lm_datamodules.files.mapping import MappedFile
from lm_datamodules.files.writing import cache_file, sweep
from lm_datamodules.ragged import Ints, running_total
from lm_datamodules.store.folders import DAMAGED_SUFFIX

ROWS_SUFFIX = ".rows"
_TRAILER = 3  # The number of spans, the number of rows, the checksum.


class Table:
    """The table at `path`, mapped when it is first read."""

    noun: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._table: tuple[Ints, Ints] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_table": None}

    @property
    def checksum(self) -> str:
        self._open()
        return bytes(MappedFile(str(self.path), 0).view[-8:]).hex()

    def _write(self, groups: Iterable[tuple[Ints, Ints]]) -> None:
        sweep(self.path.parent, shared=True)  # What killed builds left, of this table or another.
        if read_table(self.path) is None:
            write_table(self.path, groups)

    def _open(self) -> tuple[Ints, Ints]:
        self._table = self._table or read_table(self.path)
        if self._table is None:
            raise StoreError(
                f"The {self.noun} {self.path} is missing or truncated. "
                "Call prepare_data(), or run `lightning prepare`, first."
            )
        return self._table


def write_table(path: Path, groups: Iterable[tuple[Ints, Ints]]) -> None:
    """Each group has its spans in row order, and the number of spans in each of its rows."""
    checksum = xxhash.xxh3_64()
    spans = 0
    rows = 0
    with cache_file(path) as file, tempfile.TemporaryFile(dir=path.parent) as firsts:

        def write(data: Any) -> None:
            checksum.update(data)
            file.write(data)

        for group, counts in groups:
            write(np.ascontiguousarray(group, "<i8").reshape(-1).data)
            firsts.write((spans + running_total(counts)[:-1]).astype("<i8").data)
            spans = spans + len(group)
            rows = rows + len(counts)
        firsts.seek(0)
        while block := firsts.read(1 << 20):
            write(block)
        write(np.array([spans, spans, rows], "<i8").data)
        file.write(checksum.digest())
    path.with_name(path.name + DAMAGED_SUFFIX).unlink(missing_ok=True)


def read_table(path: Path) -> tuple[Ints, Ints] | None:
    size = path.stat().st_size if path.exists() else 0
    if size % 8 or size < 8 * _TRAILER:
        return None
    values = np.frombuffer(MappedFile(str(path), size).view, "<i8")
    spans, rows = values[-_TRAILER:-1].tolist()
    if len(values) != 2 * spans + rows + 1 + _TRAILER:
        return None
    return values[: 2 * spans].reshape(-1, 2), values[2 * spans : -_TRAILER]


def is_table_intact(path: Path) -> bool:
    if read_table(path) is None:
        return False
    view = MappedFile(str(path), 0).view
    return xxhash.xxh3_64_digest(view[:-8]) == bytes(view[-8:])
