"""One position for each corpus: none of its text comes twice until the rest has come once.

A pass shuffles chunks whose size is a common multiple of the row lengths drawn in that pass, and lays them
end to end. A draw cuts the next chunks at its own length. Where a pass is drawn at one length, a chunk is a
window.

    corpus   0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3      chunks of 4
    pass     2 2 2 2 0 0 0 0 3 3 3 3 1 1 1 1
    draws    a a a a a a b-b c-c-c-c c-c-c-c      6 rows of 1, then 1 of 2, then 2 of 4

A change of length passes over less than one row. Sliding windows and best-fit rows can't be cut anew, so each
length of those has a position of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.permutation import shuffle_key, shuffled

# Rows are shuffled again among those of this many chunks, so that a batch doesn't come from one place.
_GROUP_CHUNKS = 4096
# Lengths with a huge common multiple get chunks of a 256th of the corpus, but of at least 128 rows.
_LEAST_CHUNKS, _LEAST_ROWS = 256, 128
# The most chunks that are gone through to find the unread ones, after a resume with a longer row.
_MOST_LISTED = 2**25
_UNCUT = 2**62


class Stream(NamedTuple):
    """A corpus in one role at one length. It keys the shuffle of the passes that it opens."""

    corpus: str
    mixed_in: bool
    seq_len: int


@dataclass(frozen=True)
class Extent:
    """What a stream draws on: `windows` a pass, which start `step` apart in a text of `size` places.

    Streams with one `position` share it. `corpus` is the first name of the same data.
    """

    corpus: str
    position: Hashable
    windows: int
    step: int
    size: int
    shuffle: bool
    max_passes: Fraction | None

    @property
    def pads(self) -> bool:
        return self.windows * self.step > self.size


@dataclass(frozen=True)
class Pass:
    """`chunks` shuffled chunks of `chunk` places, and then a `tail` that is too short for one.

    It is pass `number` of `key`'s shuffle. `listed` names the chunks, where they are not all of the text's.
    """

    chunk: int
    chunks: int
    tail: int
    key: int
    number: int
    listed: Ints | None = None

    def rows(self, extent: Extent) -> int:
        """How many rows of that length the whole pass has."""
        in_tail = -(-self.tail // extent.step) if extent.pads else self.tail // extent.step
        return self.chunks * (self.chunk // extent.step) + in_tail

    def chunks_at(self, numbers: Ints) -> Ints:
        """The chunks in those places of the pass. Beyond its end, later passes like it go on."""
        chunks = shuffled(self.number * self.chunks + numbers, self.chunks, self.key)
        return chunks if self.listed is None else self.listed[chunks]


@dataclass(frozen=True)
class Leg:
    """`rows` rows of a pass, from its row `first` on. It is pass `serial` of its position.

    Only at one length does a leg run on into later passes.
    """

    of: Pass
    extent: Extent
    first: int
    rows: int
    serial: int

    def places(self, ranks: Ints) -> Ints:
        """Where the leg's rows start in the text."""
        of, step = self.of, self.extent.step
        if not of.chunks:
            return (self.first + ranks) % of.rows(self.extent) * step
        if of.chunk == step and not of.tail:
            return of.chunks_at(self.first + ranks) * step
        each = of.chunk // step
        rows = self.first + (self._regrouped(ranks, each * _GROUP_CHUNKS) if each > 1 else ranks)
        numbers = np.minimum(rows // each, of.chunks)
        chunks = np.where(numbers < of.chunks, of.chunks_at(numbers), of.chunks)
        places: Ints = chunks * of.chunk + (rows - numbers * each) * step
        return places

    def _regrouped(self, ranks: Ints, size: int) -> Ints:
        key = shuffle_key(self.of.key, self.of.number, self.first, self.extent.step)
        whole, ranks = self.rows // size * size, ranks.copy()
        last = ranks >= whole
        if not last.all():
            ranks[~last] += shuffled(ranks[~last], size, key) - ranks[~last] % size
        if last.any():
            ranks[last] = whole + shuffled(ranks[last] - whole, self.rows - whole, key)
        return ranks


# Picks a chunk size for a pass, given the rows that this draw still wants and a size to be a multiple of.
ChooseChunk = Callable[[int, int], int]


class Reading:
    """One position. `finished` counts its passes, and `cut_short` says that one ended with text unread."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._opened = seed, Counter[Stream]()
        self._pass: Pass | None = None
        self._place = self.finished = 0
        self._size = 1
        self._misfit = self.cut_short = False

    @property
    def passes(self) -> Fraction:
        return self.finished + Fraction(self._place, self._size)

    def rows_until(self, passes: Fraction, extent: Extent) -> int:
        """How many more rows an unshuffled reading has before it exceeds `passes`."""
        whole, part = divmod(passes - self.finished, 1)
        behind = min(extent.windows, -(-self._place // extent.step))
        return max(0, int(whole * extent.windows + math.floor(part * extent.windows)) - behind)

    def draw(self, stream: Stream, extent: Extent, rows: int, choose: ChooseChunk | None = None) -> list[Leg]:
        """The next `rows` rows. Without `choose`, the text is taken as unshuffled."""
        legs, self._size = [], extent.size
        if rows and self._pass is not None:
            if self._pass.chunk < extent.step and choose is not None:
                self._join_unread(self._pass, extent, choose(rows, self._pass.chunk))
            legs.append(self._take(extent, rows))
            rows -= legs[-1].rows
        if whole := rows // extent.windows:
            first = self._open(stream, extent, choose and extent.step, whole)
            legs.append(Leg(first, extent, 0, whole * extent.windows, self.finished))
            self.finished, rows = self.finished + whole, rows % extent.windows
        while rows:
            self._pass = self._open(stream, extent, choose and choose(rows, 1), 1)
            legs.append(self._take(extent, rows))
            rows -= legs[-1].rows
        return [leg for leg in legs if leg.rows]

    def _open(self, stream: Stream, extent: Extent, chunk: int | None, count: int) -> Pass:
        number, key = self._opened[stream], shuffle_key(self._seed, *stream)
        self._opened[stream] += count
        self.cut_short |= self._misfit
        self._misfit = False
        if chunk is None or not extent.shuffle:
            return Pass(_UNCUT, 0, extent.size, key, number)
        if chunk == extent.step:
            return Pass(chunk, extent.windows, 0, key, number)
        return Pass(chunk, *divmod(extent.size, chunk), key, number)

    def _take(self, extent: Extent, rows: int) -> Leg:
        of, step = self._pass, extent.step
        assert of is not None
        each, total = of.chunk // step, of.rows(extent)
        self._misfit |= bool(of.chunks) and of.chunk % step * _LEAST_ROWS > of.chunk
        number, within = divmod(self._place, of.chunk)
        first = min(total, number * each + min(each, -(-within // step)))
        leg = Leg(of, extent, first, min(rows, total - first), self.finished)
        if first + leg.rows == total:
            self._pass, self._place, self.finished = None, 0, self.finished + 1
        else:
            number, within = divmod(first + leg.rows, each)
            self._place = number * of.chunk + within * step
        return leg

    def _join_unread(self, of: Pass, extent: Extent, chunk: int) -> None:
        """Go on with those runs of unread chunks that make up a larger one."""
        self._misfit, joined = True, chunk // of.chunk
        listed = np.empty(0, np.int64)
        if (count := extent.size // chunk) * joined <= _MOST_LISTED:
            unread = np.zeros(extent.size // of.chunk + 1, np.bool_)
            for start in range(-(-self._place // of.chunk), of.chunks, 2**18):
                unread[of.chunks_at(np.arange(start, min(start + 2**18, of.chunks)))] = True
            listed = np.flatnonzero(unread[: count * joined].reshape(count, joined).all(axis=1))
        self._pass, self._place = Pass(chunk, len(listed), 0, of.key, of.number, listed), 0


def chunk_for(lengths: Collection[int], size: int, multiple_of: int) -> int:
    """A size that these row lengths divide. Failing that, one of which they waste under 1%."""
    common, longest = math.lcm(multiple_of, *lengths), max(lengths)
    most = max(size // _LEAST_CHUNKS // longest, _LEAST_ROWS) * longest
    return common if common <= most else most // multiple_of * multiple_of
