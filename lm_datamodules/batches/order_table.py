"""The table that `order_by` needs: a stream's documents, laid end to end again, bin by bin.

Windows are cut from this ordered text as from any other. Within a bin, documents keep the source's order.

    stream    a a a b b c c c c d d      a and c are in the later bin
    ordered   b b d d|a a a c c c c
    pairs     (0, 3) (2, 9) (4, 0) (7, 5) (11, 0)      each one's start in the ordered text, and in the stream

The table's rows are its bins. One more holds the closing pair, and then each bin's lowest and highest score.
"""

import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from lm_datamodules.errors import ConfigError
from lm_datamodules.ragged import Floats, Ints, running_total
from lm_datamodules.sampling.bins import Bins, Scored
from lm_datamodules.settings import CorpusSettings
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import Table
from lm_datamodules.store.scores import ReadColumn, Scores
from lm_datamodules.store.split import Split
from lm_datamodules.token_files.view import cut_at_edges

_PAIR_BYTES, _COPIED_PAIRS = 16, 2**17


class Bin(NamedTuple):
    documents: int
    tokens: int
    lowest: float
    highest: float


class OrderTable(Table):
    """One corpus's training text in the order of its settings. `build` writes it into the cache, once."""

    noun = "order table"

    def __init__(self, split: Split, settings: CorpusSettings, cache: Cache) -> None:
        assert settings.order_by is not None
        # Of every stored document, so that leaving others out scores none again.
        self.scores = Scores(split.whole, settings.order_by, cache)
        self._count, self._descending = settings.order_bins, settings.descending
        super().__init__(split.table_path(cache, self.scores.path.name, self._count, self._descending))

    @property
    def tokens(self) -> int:
        return self.borders[-1]

    @property
    def documents(self) -> int:
        return int(self._open()[1][self._count])

    @cached_property
    def borders(self) -> tuple[int, ...]:
        """Where each bin starts in the ordered text, and where the last ends."""
        pairs, firsts = self._open()
        return tuple(pairs[firsts[: self._count + 1], 0].tolist())

    @property
    def bins(self) -> list[Bin]:
        """In the order in which they are read."""
        pairs, firsts = self._open()
        sizes = np.diff(firsts[: self._count + 1]).tolist(), np.diff(self.borders).tolist()
        return list(map(Bin, *sizes, *pairs[-self._count :].view("<f8").T.tolist()))

    def document_ends(self, start: int, stop: int) -> Ints:
        """The positions `end` of the ordered text with start < end <= stop at which a document ends."""
        edges = self._open()[0][: self.documents + 1, 0]
        return edges[slice(*edges.searchsorted([start, stop], "right"))]

    def spans(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        """The ranges of the stream behind these of the ordered text: how many each has, starts, stops."""
        counts, lows, highs, shifts = cut_at_edges(self._open()[0][: self.documents + 1], starts, stops)
        return counts, lows + shifts, highs + shifts

    def build(self, split: Split, read_column: ReadColumn, label: str) -> None:
        self.scores.build(split.whole, read_column, label)
        self._write(self._groups(split))

    def _scored(self, split: Split) -> Iterator[Scored]:
        for block in self.scores.blocks():
            starts = split.from_whole(block.starts)
            sizes = split.from_whole(block.starts + block.sizes) - starts
            yield Scored(starts[sizes > 0], sizes[sizes > 0], block.scores[sizes > 0])

    def _groups(self, split: Split) -> Iterator[tuple[Ints, Ints]]:
        bins = Bins(partial(self._scored, split), split.stream.tokens, self._count)
        if not bins.documents.all():
            raise self._too_few(bins)
        direction = slice(None, None, -1 if self._descending else 1)
        borders, firsts = running_total(bins.tokens[direction]), running_total(bins.documents[direction])
        with tempfile.TemporaryFile(dir=self.path.parent) as sorted_pairs:
            extremes = self._sort_into(sorted_pairs, split, bins, borders[:-1].copy(), firsts[:-1].copy())
            sorted_pairs.seek(0)
            for first, stop in pairwise(firsts.tolist()):
                for start in range(first, stop, _COPIED_PAIRS):
                    data = sorted_pairs.read(_PAIR_BYTES * min(_COPIED_PAIRS, stop - start))
                    pairs = np.frombuffer(data, "<i8").reshape(-1, 2)
                    yield pairs, np.array([stop - first] * (start == first), np.int64)
        yield np.vstack([[borders[-1], 0], extremes.view("<i8")]), np.array([1 + self._count])

    def _sort_into(
        self, file: BinaryIO, split: Split, bins: Bins, next_starts: Ints, next_pairs: Ints
    ) -> Floats:
        """Write each block's pairs where their bins go on. Returns each bin's lowest and highest score."""
        extremes = np.full((self._count, 2), [np.inf, -np.inf], "<f8")
        for block in self._scored(split):
            numbers = self._count - 1 - bins.of(block) if self._descending else bins.of(block)
            order, counts = numbers.astype(np.uint16).argsort(kind="stable"), np.bincount(numbers)
            stops = counts.cumsum()
            for number in np.flatnonzero(counts).tolist():
                chosen = order[stops[number] - counts[number] : stops[number]]
                edges, scores = next_starts[number] + running_total(block.sizes[chosen]), block.scores[chosen]
                file.seek(int(next_pairs[number]) * _PAIR_BYTES)
                file.write(np.column_stack([edges[:-1], block.starts[chosen]]).astype("<i8").data)
                next_starts[number], next_pairs[number] = edges[-1], next_pairs[number] + len(chosen)
                lowest, highest = extremes[number]
                extremes[number] = min(lowest, scores.min()), max(highest, scores.max())
        return extremes

    def _too_few(self, bins: Bins) -> ConfigError:
        if not (documents := int(bins.documents.sum())):
            return ConfigError(
                "none of its training documents has a score for `order_by`. Check the column's name. With "
                'on_error="raise", the error lists the columns.'
            )
        longest = max(int(block.sizes.max(initial=0)) for block in self.scores.blocks())
        return ConfigError(
            f"`order_by` sorts whole documents, and {documents:,} training document(s) are too few to fill "
            f"{self._count:,} bins of equal tokens: the longest has {longest:,} of the "
            f'{bins.tokens.sum():,}. Cut the text into more documents, with split="paragraphs" or "lines" or '
            "a `separator` on its FileSource, or lower `order_bins`."
        )
