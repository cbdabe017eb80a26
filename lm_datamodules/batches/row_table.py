"""The table that best-fit packing needs: which spans of a token stream make up each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.errors import StoreError
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints, ranges
from lm_datamodules.sampling.packing import best_fit
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import ROWS_SUFFIX, read_table, write_table
from lm_datamodules.store.supply import Split

# Documents are packed in groups of about this many tokens, to bound memory. It decides the rows.
_GROUP_TOKENS = 2**24


class RowTable:
    """The rows of one split at one length. `build` writes them into the cache, once.

    With `whole`, the documents that are longer than a row are left out.
    """

    def __init__(self, split: Split, seq_len: int, cache: Cache, whole: bool = False) -> None:
        self._stream, self._seq_len, self._whole = split.stream, seq_len, whole
        in_cache = split.store is not None and split.store.folder.path.parent == cache.mirror.path
        folder = split.store.folder.path if split.store and in_cache else cache.tables.path
        # Without an index of their own, the tokenizer's EOS decides where documents end.
        marks = [split.tokenizer.fingerprint, split.stream.eos_id] if split.stream.needs_eos else []
        marks += ["whole"] if whole else []
        self.path = folder / f"{digest([split.identity, seq_len, *marks])}{ROWS_SUFFIX}"
        self._table: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_table": None}

    def __len__(self) -> int:
        return len(self._open()[1]) - 1

    @property
    def spans_per_row(self) -> int:
        return -(-len(self._open()[0]) // max(1, len(self))) or 1

    def spans(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """How many spans each row has, their starts and their stops."""
        spans, firsts = self._open()
        counts = firsts[rows + 1] - firsts[rows]
        starts, stops = spans.take(ranges(firsts[rows], counts), axis=0).T
        return counts, starts, stops

    def padding(self) -> int:
        """The positions in all rows that hold no token."""
        spans = self._open()[0]
        return len(self) * self._seq_len - int(np.minimum(spans[:, 1] - spans[:, 0], self._seq_len).sum())

    def build(self) -> None:
        if read_table(self.path) is None:
            write_table(self.path, self._groups())

    def _groups(self) -> Iterator[tuple[Ints, Ints]]:
        start, total = 0, self._stream.tokens
        for group in range(0, total, _GROUP_TOKENS):
            last = [total] if group + _GROUP_TOKENS >= total else []
            ends = self._stream.document_ends(group, min(total, group + _GROUP_TOKENS))
            bounds = np.concatenate([[start], ends, np.array(last, np.int64)])
            del ends
            yield best_fit(bounds, self._seq_len, self._whole)
            start = int(bounds[-1])

    def _open(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        self._table = self._table or read_table(self.path)
        if self._table is None:
            raise StoreError(
                f"The packing table {self.path} is missing or truncated. "
                "Call prepare_data(), or run `lightning prepare`, first."
            )
        return self._table
