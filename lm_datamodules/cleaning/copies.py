"""`dedup`: a split without the documents that equal an earlier one."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from lm_datamodules.ragged import Ints
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import Table
from lm_datamodules.store.split import Split
from lm_datamodules.token_files.view import KeptSpans, stacked

# Documents are shared out among files by their hashes, so that about this many are sorted at once.
DOCUMENTS_AT_ONCE = 2**22
_HASHED_TOKENS = 2**22
_TOKENS_PER_DOCUMENT = 256  # A guess for ready-made tokens, whose documents haven't been counted.


class CopyTable(Table):
    """One row is the pairs of a view of the first copies. The second counts the others, and their tokens."""

    noun = "table of copies"

    def __init__(self, split: Split, cache: Cache) -> None:
        super().__init__(split.table_path(cache, "copies"))
        self._write(_rows(split, self.path.parent))
        self.copies, self.tokens = self._open()[0][-1].tolist()

    @property
    def pairs(self) -> Ints:
        return self._open()[0][:-1]


def _rows(split: Split, folder: Path) -> Iterator[tuple[Ints, Ints]]:
    copies = stacked(_later_copies(split, folder))
    pairs = KeptSpans.without(copies, split.stream.tokens).pairs
    yield pairs, np.array([len(pairs)])
    yield np.array([[len(copies), np.diff(copies).sum()]]), np.array([1])


def _later_copies(split: Split, folder: Path) -> Iterator[Ints]:
    documents = split.documents or split.stream.tokens // _TOKENS_PER_DOCUMENT
    with ExitStack() as stack:
        count = 1 + documents // DOCUMENTS_AT_ONCE
        files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(count)]
        for starts, stops, hashes in _hashed_documents(split):
            owners = (hashes % np.uint64(count)).astype(np.uint16)
            order = owners.argsort(kind="stable")
            rows = np.column_stack([starts, stops, hashes.view(np.int64)])[order]
            for file, part in zip(
                files, np.split(rows, owners[order].searchsorted(range(1, count))), strict=True
            ):
                file.write(part.tobytes())
        for file in files:
            file.seek(0)
            rows = np.frombuffer(file.read(), np.int64).reshape(-1, 3)
            order = rows[:, 2].argsort(kind="stable")
            is_later = np.diff(rows[order, 2]) == 0
            yield rows[order[1:][is_later], :2]


def _hashed_documents(split: Split) -> Iterator[tuple[Ints, Ints, NDArray[np.uint64]]]:
    """Ready-made tokens have no hashes of their text, so the tokens are hashed."""
    if split.store is not None:
        yield from (block[:3] for block in split.indexed())
        return
    for bounds in split.document_bounds():
        hashes = np.fromiter((_hash(split, *span) for span in pairwise(bounds.tolist())), np.uint64)
        has_tokens = bounds[:-1] < bounds[1:]
        yield bounds[:-1][has_tokens], bounds[1:][has_tokens], hashes[has_tokens]


def _hash(split: Split, start: int, stop: int) -> int:
    running = xxhash.xxh3_64()
    for low in range(start, stop, _HASHED_TOKENS):
        running.update(split.stream.read(low, min(stop, low + _HASHED_TOKENS)).data)
    return running.intdigest()
