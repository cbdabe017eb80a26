"""Each training document's difficulty, worked out once and kept beside its store. Nothing is tokenized."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.files.writing import TEMPORARY_SUFFIX
from lm_datamodules.ragged import Floats, Ints
from lm_datamodules.sampling.bins import Scored
from lm_datamodules.scorer import Scorer, order_name
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import Table, read_table
from lm_datamodules.store.scoring import complete_journal, journal_pairs, open_journal
from lm_datamodules.store.split import Split

_BLOCK_DOCUMENTS = 2**17
_DECODED_TOKENS = 2**18
_RAW_DEFLATE = -15  # With no header, which would only raise the scores of short documents.

# From a column's name to its value for each of the split's documents, NaN where a bad record is skipped.
ReadColumn = Callable[[str], Iterable[float]]


class Scores(Table):
    """A pair for each document: where it ends, and the bits of its score."""

    noun = "table of scores"

    def __init__(self, split: Split, order_by: str | Scorer, cache: Cache) -> None:
        # The text that is compressed depends on the tokenizer, which ready-made tokens don't name.
        super().__init__(split.table_path(cache, "scores", order_name(order_by), split.tokenizer.fingerprint))
        self._order_by = order_by

    def build(self, split: Split, read_column: ReadColumn, label: str) -> None:
        journal_path = self.path.with_name(self.path.name + TEMPORARY_SUFFIX)
        if isinstance(self._order_by, str):
            self._write(_groups(split, self._order_by, read_column, label))
        elif read_table(self.path) is None:
            with open_journal(journal_path) as journal:
                complete_journal(journal, split, self._order_by, label)
                self._write((pairs, np.empty(0, np.int64)) for pairs in journal_pairs(journal, split))
            journal_path.unlink(missing_ok=True)

    def blocks(self) -> Iterator[Scored]:
        """The documents that have tokens and a score."""
        pairs = self._open()[0]
        for first in range(0, len(pairs), _BLOCK_DOCUMENTS):
            stops, bits = pairs[first : first + _BLOCK_DOCUMENTS].T
            sizes = np.diff(stops, prepend=pairs[first - 1, 0] if first else 0)
            scores = bits.view("<f8")
            kept = (sizes > 0) & ~np.isnan(scores)
            yield Scored((stops - sizes)[kept], sizes[kept], scores[kept])

    @property
    def documents(self) -> int:
        return len(self._open()[0])

    @property
    def unscored(self) -> int:
        scores = self._open()[0][:, 1].view("<f8")
        starts = range(0, len(scores), _BLOCK_DOCUMENTS)
        return sum(int(np.isnan(scores[first : first + _BLOCK_DOCUMENTS]).sum()) for first in starts)

    def at(self, position: int) -> float:
        """The score of the document that holds this token."""
        stops, bits = self._open()[0].T
        return float(bits.view("<f8")[stops.searchsorted(position, "right")])


def _groups(split: Split, order_by: str, read_column: ReadColumn, label: str) -> Iterator[tuple[Ints, Ints]]:
    kind, _, column = order_by.partition(":")
    values = iter(read_column(column) if column else ())
    with progress_bar(f"Scoring {label}", split.stream.tokens) as bar:
        for bounds in split.document_bounds():
            if kind == "length":
                scores: Floats = np.diff(bounds).astype("<f8")
            elif kind == "compression":
                scores = np.fromiter(_compressions(split, bounds), "<f8")
            else:
                scores = np.fromiter(islice(values, len(bounds) - 1), "<f8", len(bounds) - 1)
            yield np.column_stack([bounds[1:], scores.view("<i8")]), np.empty(0, np.int64)
            bar.update(int(bounds[-1] - bounds[0]))


def _compressions(split: Split, bounds: Ints) -> Iterator[float]:
    """Compressed bytes over bytes, of each document's text without its special tokens."""
    tokenizer = split.tokenizer
    is_text = np.ones(tokenizer.vocab_size, np.bool_)
    is_text[list(tokenizer.special_tokens.values())] = False
    held_from = held_to = 0
    held: NDArray[Any] = np.empty(0)
    for start, stop in pairwise(bounds.tolist()):
        compressor = zlib.compressobj(wbits=_RAW_DEFLATE)
        size = 0
        compressed = 0
        for low in range(start, stop, _DECODED_TOKENS):
            if (high := min(stop, low + _DECODED_TOKENS)) > held_to:
                held_from, held_to = low, low + _DECODED_TOKENS
                held = split.stream.read(held_from, held_to)
            ids = held[low - held_from : high - held_from]
            text = tokenizer.decode(ids[is_text.take(ids, mode="clip") | (ids >= len(is_text))]).encode()
            size = size + len(text)
            compressed = compressed + len(compressor.compress(text))
        yield (compressed + len(compressor.flush())) / size if size else 1.0
