"""The windows of a token stream at one row length, cut from concatenated text or packed by best fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_datamodules.batches.order_table import OrderTable
from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.ragged import Ints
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

    def spans(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        """The ranges of the stream in these windows: how many each has, their starts, their stops."""
        counts, starts, stops = self.cuts(places)
        if self.ordered is None:
            return counts, starts, stops
        documents, starts, stops = self.ordered.spans(starts, stops)
        return (
            documents if self.packed is None else counts,
            starts,
            stops,
        )  # A packed span is in one document.

    def cuts(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        """The same for the text that they are cut from."""
        if self.packed is not None:
            return self.packed.spans(places)
        starts = np.minimum(places, self.tokens - 1)
        return np.ones_like(starts), starts, np.minimum(starts + self.seq_len + 1, self.tokens)
