"""The windows of a token stream at one row length, cut from concatenated text or packed by best fit."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lm_datamodules.batches.order_table import OrderTable
from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.packing import PackedRows
from lm_datamodules.token_files.stream import TokenStream


@dataclass(frozen=True)
class Windows:
    """With `pad_last`, the tokens after the last whole window make one more.

    With `ordered`, they are cut from that table's text, and so each is several ranges of the stream.
    """

    stream: TokenStream
    seq_len: int
    stride: int
    pad_last: bool
    packed: RowTable | None = None
    ordered: OrderTable | None = None
    repacked: PackedRows | None = None  # More rows, whose places follow those of `packed`.

    def with_rows(self, repacked: PackedRows | None) -> "Windows":
        return self if repacked is None else replace(self, repacked=repacked)

    def bin_at(self, place: int) -> int:
        """Counted from 0."""
        if self.repacked is not None and place >= self.count:
            return bisect_right(self.repacked.bins, place - self.count)
        return bisect_right(self.bins, place + (self.step - 1) // 2)

    @property
    def tokens(self) -> int:
        return (self.ordered or self.stream).tokens

    @cached_property
    def bins(self) -> tuple[int, ...]:
        """The places at which an order's later bins start."""
        borders = self.ordered.borders[1:-1] if self.ordered else ()
        return borders if self.packed is None else tuple(map(self.packed.rows_before, borders))

    @cached_property
    def count(self) -> int:
        if self.packed is not None:
            return len(self.packed)
        spare = self.tokens - 1 - self.seq_len
        if not self.pad_last:
            return max(0, spare // self.stride + 1)
        with_a_target = -(-(self.tokens - 1) // self.stride)
        return min(with_a_target, max(0, -(-spare // self.stride)) + 1)

    @property
    def spans_per_row(self) -> int:
        """On average, rounded up."""
        if self.packed is not None:
            return self.packed.spans_per_row
        return 1 if self.ordered is None else 2 + self.seq_len * self.ordered.documents // self.tokens

    @property
    def step(self) -> int:
        """The distance between the places of neighbouring windows. A place is a token, or a best-fit row."""
        return self.stride if self.packed is None else 1

    def spread_evenly(self, chosen: int, rows: Ints) -> Ints:
        """Places for so many `chosen` rows: row i is the middle window of the i-th of as many equal parts."""
        whole, rest = divmod(self.count, 2 * chosen)
        return ((2 * rows + 1) * whole + (2 * rows + 1) * rest // (2 * chosen)) * self.step

    def spans(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        """The ranges of the stream in these windows: how many each has, their starts, their stops."""
        counts, starts, stops = self.cuts(places)
        if self.ordered is None:
            return counts, starts, stops
        documents, starts, stops = self.ordered.spans(starts, stops)
        # A packed span is in one document.
        return documents if self.packed is None else counts, starts, stops

    def cuts(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        """The same for the text that they are cut from."""
        if self.packed is not None:
            return self.packed.spans(places) if self.repacked is None else self._from_both_tables(places)
        starts = np.minimum(places, self.tokens - 1)
        return np.ones_like(starts), starts, np.minimum(starts + self.seq_len + 1, self.tokens)

    def _from_both_tables(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        assert self.packed is not None and self.repacked is not None
        is_own = places < self.count
        own = self.packed.spans(places[is_own])
        others = self.repacked.spans(places[~is_own] - self.count)
        counts = np.empty_like(places)
        counts[is_own], counts[~is_own] = own[0], others[0]
        spans = np.empty((2, counts.sum()), np.int64)
        spans[:, is_own.repeat(counts)] = own[1:]
        spans[:, ~is_own.repeat(counts)] = others[1:]
        return counts, spans[0], spans[1]
