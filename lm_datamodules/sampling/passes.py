"""One position for each corpus: none of its text comes twice until the rest has come once.

A pass shuffles chunks whose size is a common multiple of the row lengths drawn in that pass, and lays them
end to end. A draw cuts the next chunks at its own length. Where a pass is drawn at one length, a chunk is a
window.

    corpus   0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3      chunks of 4
    pass     2 2 2 2 0 0 0 0 3 3 3 3 1 1 1 1
    draws    a a a a a a b-b c-c-c-c c-c-c-c      6 rows of 1, then 1 of 2, then 2 of 4

A change of length passes over less than one row. Where the common multiple is large, a short draw would come
from a few long stretches, so `chunk_for` takes a smaller chunk and passes over the end of each.

An ordered text has bins. Chunks and rows are shuffled within each, and a chunk is in its middle's bin.

Sliding windows and best-fit rows can't be cut anew, so each length of those has a position of its own.

A decision changes how many rows a draw takes, and must move none that is behind it. So a draw is laid out for
the rows planned when its epoch began. What it takes beyond them is open-ended: laid out up to the end of the
pass. Where it stops within a group of rows, the group's unread ones are loose, and the next draw takes them.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.loose import Loose
from lm_datamodules.sampling.permutation import shuffle_key, shuffled, shuffled_in_bins, shuffled_in_groups

# Rows are shuffled again among those of this many chunks, so that a batch doesn't come from one place.
_GROUP_CHUNKS = 4096
# A common multiple is taken if it is at most this many of the longest rows.
_EXACT_ROWS = 16
# Else, a pass that is read to its end passes over at most one part in this many.
_WASTE = 128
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

    Streams with one `position` share it. `corpus` is the first name of the same data. If the text is ordered,
    its later `bins` start at those places.
    """

    corpus: str
    position: Hashable
    windows: int
    step: int
    size: int
    shuffle: bool
    max_passes: Fraction | None
    bins: tuple[int, ...] = ()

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
    bins: tuple[int, ...] = ()

    @cached_property
    def borders(self) -> Ints:
        """The chunks before each bin, and then all of them."""
        firsts = _units_before(self.bins, self.chunk)
        firsts = np.minimum(firsts, self.chunks) if self.listed is None else self.listed.searchsorted(firsts)
        return np.append(firsts, self.chunks)

    def rows(self, extent: Extent) -> int:
        """How many rows of that length the whole pass has."""
        in_tail = -(-self.tail // extent.step) if extent.pads else self.tail // extent.step
        return self.chunks * (self.chunk // extent.step) + in_tail

    def chunks_at(self, numbers: Ints) -> Ints:
        """The chunks in those places of the pass. Beyond its end, later passes like it go on."""
        positions = self.number * self.chunks + numbers
        if self.bins:
            chunks = shuffled_in_bins(positions, self.borders, self.key)
        else:
            chunks = shuffled(positions, self.chunks, self.key)
        return chunks if self.listed is None else self.listed[chunks]


@dataclass(frozen=True)
class Leg:
    """`rows` rows of a pass, from its row `first` on. It is pass `serial` of its position.

    Only at one length does a leg run on into later passes. It is laid out for `span` rows, in groups of
    `group` chunks, and serves fewer after a decision. `listed` are its places, if its rows were loose.
    """

    of: Pass
    extent: Extent
    first: int
    rows: int
    serial: int
    span: int
    group: int = _GROUP_CHUNKS
    listed: Ints | None = None

    def places(self, ranks: Ints) -> Ints:
        """Where the leg's rows start in the text."""
        of, step = self.of, self.extent.step
        if self.listed is not None:
            return self.listed[ranks]
        if not of.chunks:
            ranks = self._regrouped(ranks, self.span) if self.extent.shuffle else ranks
            return (self.first + ranks) % of.rows(self.extent) * step
        if of.chunk == step and not of.tail:
            return of.chunks_at(self.first + ranks) * step
        each = of.chunk // step
        rows = self.first + (self._regrouped(ranks, each * self.group) if each > 1 else ranks)
        numbers = np.minimum(rows // each, of.chunks)
        chunks = np.where(numbers < of.chunks, of.chunks_at(numbers), of.chunks)
        places: Ints = chunks * of.chunk + (rows - numbers * each) * step
        return places

    @property
    def touched(self) -> int:
        """Its rows up to the end of the group that it stops in."""
        each = self.of.chunk // self.extent.step
        if each == 1 or not self.extent.shuffle or self.rows == self.span:
            return self.rows
        size, after = each * self.group, self._sections.searchsorted(self.rows)
        start, stop = self._sections[after - 1 : after + 1].tolist()
        return int(min(stop, start + -(-(self.rows - start) // size) * size))

    @property
    def bin_starts(self) -> Ints:
        """The rank at which each bin of its pass starts, which may lie outside the leg."""
        of, step = self.of, self.extent.step
        rows = of.borders[:-1] * (of.chunk // step) if of.chunks else _units_before(self.extent.bins, step)
        return rows - self.first

    @cached_property
    def _sections(self) -> Ints:
        """The ranks across which no row is moved."""
        return np.unique([0, *self.bin_starts.clip(0, self.span), self.span])

    @property
    def stretches(self) -> int:
        """About how many separate stretches of the text its rows come from."""
        return -(-self.rows // (self.of.chunk // self.extent.step))

    def _regrouped(self, ranks: Ints, size: int) -> Ints:
        moved, sections = np.empty_like(ranks), self._sections.searchsorted(ranks, "right")
        for after in np.flatnonzero(np.bincount(sections)).tolist():
            (start, stop), chosen = self._sections[after - 1 : after + 1].tolist(), sections == after
            key = shuffle_key(self.of.key, self.of.number, self.first + start, self.extent.step)
            moved[chosen] = start + shuffled_in_groups(ranks[chosen] - start, stop - start, size, key)
        return moved


def _units_before(bins: tuple[int, ...], unit: int) -> Ints:
    """The chunks or rows of that size before each bin."""
    units: Ints = (np.array([0, *bins]) + unit // 2) // unit
    return units


# Picks a pass's chunk size, given the rows that this draw still wants, or 0 if it is open-ended. None: the
# pass has one length.
ChooseChunk = Callable[[int], int | None]


class Reading:
    """One position. `finished` counts its passes, and `cut_short` says that one ended with text unread."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._opened = seed, Counter[Stream]()
        self._pass: Pass | None = None
        self._set_aside: list[Pass] = []  # What the pass has left besides, in chunks too short for a draw.
        self._loose, self._loose_serial = Loose.none(), 0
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

    def draw(
        self,
        stream: Stream,
        extent: Extent,
        rows: int,
        choose: ChooseChunk | None = None,
        planned: int | None = None,
    ) -> list[Leg]:
        """The next `rows` rows, of which `planned` were known. Without `choose`, the text is unshuffled."""
        self._size, planned = extent.size, rows if planned is None else planned
        choose = choose if extent.shuffle else None
        legs = self._draw(stream, extent, min(rows, planned), planned, choose)
        legs += self._draw(stream, extent, max(0, rows - planned), None, choose)
        return [leg for leg in legs if leg.rows]

    def _draw(
        self, stream: Stream, extent: Extent, rows: int, planned: int | None, choose: ChooseChunk | None
    ) -> list[Leg]:
        legs = self._take_loose(extent, rows) if rows and self._loose.size else []
        done = sum(leg.rows for leg in legs)
        while done < rows:
            wanted = None if planned is None else planned - done
            if self._pass or self._take_up_again(extent):
                assert self._pass is not None
                if self._pass.chunk < extent.step:
                    self._join_unread(self._pass, extent)
            else:
                chunk = choose(wanted or 0) if choose and (wanted or 0) < extent.windows else None
                if chunk is None and (whole := (rows - done) // extent.windows):
                    first, count = (
                        self._open(stream, extent, bool(choose), None, whole),
                        whole * extent.windows,
                    )
                    legs.append(Leg(first, extent, 0, count, self.finished, count))
                    self.finished, done = self.finished + whole, done + count
                    continue
                self._pass = self._open(stream, extent, bool(choose), chunk, 1)
            legs.append(self._take(extent, rows - done, wanted))
            done += legs[-1].rows
        return legs

    def _take_loose(self, extent: Extent, rows: int) -> list[Leg]:
        places = self._loose.rows(extent.step, extent.size if extent.pads else None)
        if not (rows := min(rows, len(places))):
            return []
        key = shuffle_key(self._seed, extent.corpus, self._loose_serial, len(places))
        places = places[shuffled(np.arange(rows), len(places), key)]
        self._loose = self._loose.without(places, extent.step)
        of = Pass(extent.step, rows, 0, key, 0)
        return [Leg(of, extent, 0, rows, self._loose_serial, rows, listed=places)]

    def _open(self, stream: Stream, extent: Extent, shuffle: bool, chunk: int | None, count: int) -> Pass:
        number, key = self._opened[stream], shuffle_key(self._seed, *stream)
        self._opened[stream] += count
        self.cut_short |= self._misfit or self._loose.size > max(extent.step, 4 * extent.size // _WASTE)
        self._misfit, self._loose = False, Loose.none()
        if not shuffle:
            return Pass(_UNCUT, 0, extent.size, key, number)
        if chunk is None:
            return Pass(extent.step, extent.windows, 0, key, number, bins=extent.bins)
        return Pass(chunk, *divmod(extent.size, chunk), key, number, bins=extent.bins)

    def _take(self, extent: Extent, rows: int, planned: int | None) -> Leg:
        of, step = self._pass, extent.step
        assert of is not None
        each, total = of.chunk // step, of.rows(extent)
        self._misfit |= bool(of.chunks) and of.chunk % step * _WASTE > of.chunk
        number, within = divmod(self._place, of.chunk)
        first = min(total, number * each + min(each, -(-within // step)))
        span = total - first if planned is None else min(planned, total - first)
        leg = Leg(of, extent, first, min(rows, span), self.finished, span)
        if planned is None:  # Small groups, since a longer row can't be cut from what is left loose.
            leg = replace(leg, group=min(max(1, of.chunks // _WASTE), _GROUP_CHUNKS))
        if leg.touched > leg.rows:
            unread = leg.places(np.arange(leg.rows, leg.touched))
            self._loose = self._loose.joined(unread, np.minimum(unread + step, extent.size))
            self._loose_serial = self.finished
        if first + leg.touched == total:
            self._pass, self._place = None, 0
            self.finished += not self._set_aside
        else:
            number, within = divmod(first + leg.touched, each)
            self._place = number * of.chunk + within * step
        return leg

    def _join_unread(self, of: Pass, extent: Extent) -> None:
        """Go on with those runs of unread chunks that make up a row, and set the others aside."""
        joined, listed = -(-extent.step // of.chunk), np.empty(0, np.int64)
        if (count := extent.size // of.chunk) > _MOST_LISTED:
            self._misfit = True
        else:
            unread = np.zeros(count + 1, np.bool_)
            for start in range(-(-self._place // of.chunk), of.chunks, 2**18):
                unread[of.chunks_at(np.arange(start, min(start + 2**18, of.chunks)))] = True
            runs = unread[: count // joined * joined].reshape(-1, joined)
            listed = np.flatnonzero(runs.all(axis=1))
            runs[listed] = False
            if (others := np.flatnonzero(unread[:count])).size:
                self._set_aside.append(replace(of, chunks=len(others), tail=0, listed=others))
        self._pass = replace(of, chunk=joined * of.chunk, chunks=len(listed), tail=0, listed=listed)
        self._place = 0

    def _take_up_again(self, extent: Extent) -> bool:
        if self._set_aside and self._set_aside[-1].chunk < extent.step:
            self._set_aside, self._misfit, self.finished = [], True, self.finished + 1
        self._pass = self._set_aside.pop() if self._set_aside else None
        return self._pass is not None


def chunk_for(rows: Mapping[int, int], size: int, draws: int | None) -> int:
    """A small chunk for a pass that gives so many `rows` of each length.

    `draws` is how many draws take them, if nothing is drawn after those. Then what a chunk passes over
    doesn't matter, as long as the pass has chunks enough.
    """
    common, longest = math.lcm(*rows), max(rows)
    if common <= _EXACT_ROWS * longest:
        return common
    for chunk in range(longest, _WASTE * longest, longest):
        needed = sum(count // (chunk // length) for length, count in rows.items())
        if draws is not None and needed + 2 * draws <= size // chunk:
            return chunk
        if all(chunk % length * _WASTE <= chunk for length in rows):
            return chunk
    return _WASTE * longest
