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
For a pass that is read in part, see `sweeps.py`.

Sliding windows can't be cut anew, so each length of those has a position of its own. For packed rows, see
`repacking.py`.

A decision changes how many rows a draw takes, and must move none that is behind it. So a draw is laid out for
the rows planned when its epoch began. What it takes beyond them is open-ended: laid out up to the end of the
pass. Where it stops within a group of rows, the next draw first takes the group's unread ones.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.packing import PackedRows, PackingTable
from lm_datamodules.sampling.permutation import shuffle_key, shuffled, shuffled_in_bins, shuffled_in_groups
from lm_datamodules.sampling.sweeps import Forecast, Outlook, Sweeps
from lm_datamodules.sampling.unread import UnreadSpans

# Rows are shuffled again among those of this many chunks, so that a batch doesn't come from one place.
_GROUP_CHUNKS = 4096
# A common multiple is taken if it is at most this many of the longest rows.
_EXACT_ROWS = 16
# Else, a pass that is read to its end passes over at most one part in this many.
_WASTE = 128
# The most chunks that are gone through to find the unread ones, after a resume with a longer row.
_MOST_LISTED = 2**25
_UNCUT = 2**62


class DrawKey(NamedTuple):
    """A corpus in one role at one length. It keys the shuffle of the passes that it opens."""

    corpus: str
    mixed_in: bool
    seq_len: int


@dataclass(frozen=True)
class WindowLayout:
    """How a corpus is cut: into `windows` a pass, which start `step` apart in a text of `size` places.

    A place is a token, or a row of the packing `table`. Draws with one `position` share it. `corpus` is the
    first name of the same data. If the text is ordered, its later `bins` start at those places.
    """

    corpus: str
    position: Hashable
    windows: int
    step: int
    size: int
    shuffle: bool
    max_passes: Fraction | None
    bins: tuple[int, ...] = ()
    table: PackingTable | None = None

    @property
    def pads(self) -> bool:
        return self.windows * self.step > self.size


@dataclass(frozen=True)
class Pass:
    """`chunks` shuffled chunks of `chunk` places, and then a `tail` that is too short for one.

    It is pass `number` of `key`'s shuffle. `listed` names the chunks, where they are not all of the text's.
    With `sweeps`, the `bins` come more than once, for a part each. Without `shuffle`, only that moves chunks.
    """

    chunk: int
    chunks: int
    tail: int
    key: int
    number: int
    listed: Ints | None = None
    bins: tuple[int, ...] = ()
    sweeps: Sweeps | None = None
    shuffle: bool = True

    @cached_property
    def borders(self) -> Ints:
        """The chunks before each bin, and then all of them."""
        firsts = _units_before(self.bins, self.chunk)
        firsts = np.minimum(firsts, self.chunks) if self.listed is None else self.listed.searchsorted(firsts)
        return np.append(firsts, self.chunks)

    def rows(self, layout: WindowLayout) -> int:
        """How many rows of that length the whole pass has."""
        in_tail = -(-self.tail // layout.step) if layout.pads else self.tail // layout.step
        return self.chunks * (self.chunk // layout.step) + in_tail

    def chunks_at(self, numbers: Ints) -> Ints:
        """The chunks in those places of the pass. Beyond its end, later passes like it go on."""
        if self.sweeps is not None:
            within = numbers % self.chunks
            numbers = numbers - within + self.sweeps.in_bin_order(within)
        positions = self.number * self.chunks + numbers
        if not self.shuffle:
            chunks = positions % self.chunks
        elif self.bins:
            chunks = shuffled_in_bins(positions, self.borders, self.key)
        else:
            chunks = shuffled(positions, self.chunks, self.key)
        return chunks if self.listed is None else self.listed[chunks]

    def swept(self, layout: WindowLayout, first: int, rows: int, outlook: Outlook) -> "Pass":
        """With sweeps for its `rows` rows from `first` on. No row before a forecast's rank depends on it."""
        per_chunk = self.chunk // layout.step
        sweeps = self.sweeps or Sweeps.none(np.diff(self.borders))

        def chunks_before(rank: int) -> int:
            row = first + max(0, rank - outlook.rank)
            return min(self.chunks, -(-row // per_chunk))

        def chunks_wanted(forecast: Forecast, at: int) -> int:
            rank = outlook.rank + max(0, at * per_chunk - first)
            packed_rows = None if layout.table is None else len(layout.table)
            return forecast.from_rank(rank).chunks(self.chunk, packed_rows)

        forecasts = outlook.within(rows)
        stops = [*(forecast.rank for forecast in forecasts[1:]), outlook.rank + rows]
        for forecast, stop in zip(forecasts, stops, strict=True):
            if forecast.rank != sweeps.since:
                at = chunks_before(forecast.rank)
                if per_chunk > 1 and layout.shuffle and forecast.rank > outlook.rank:
                    at = sweeps.section_end(at)  # The rows behind may come from all over their section.
                sweeps = replace(sweeps.refitted(at, chunks_wanted(forecast, at)), since=forecast.rank)
            while sweeps.stop < chunks_before(stop):
                sweeps = sweeps.extended(chunks_wanted(forecast, sweeps.stop) or self.chunks)
        return self if sweeps is self.sweeps else replace(self, sweeps=sweeps)


@dataclass(frozen=True)
class PassSlice:
    """`rows` rows of a pass, from its row `first` on. It is pass `serial` of its position.

    Only at one length does a slice run on into later passes.

    Attributes:
        span: The rows that it is laid out for, in groups of `group` chunks. After a decision it serves fewer.
        listed: Its places, if it takes what an earlier slice has left unread.
        repacked: The rows that it reads in place of the packing table's. Their places start at `offset`.
    """

    of: Pass
    layout: WindowLayout
    first: int
    rows: int
    serial: int
    span: int
    group: int = _GROUP_CHUNKS
    listed: Ints | None = None
    repacked: PackedRows | None = None
    offset: int = 0

    def places(self, ranks: Ints) -> Ints:
        """Where its rows start in the text."""
        places = self._places(ranks)
        return places + self.offset if self.offset else places

    def _places(self, ranks: Ints) -> Ints:
        of, step = self.of, self.layout.step
        if self.listed is not None:
            return self.listed[ranks]
        if not of.chunks:
            ranks = self._regrouped(ranks, self.span) if self.layout.shuffle else ranks
            return (self.first + ranks) % of.rows(self.layout) * step
        if of.chunk == step and not of.tail:
            return of.chunks_at(self.first + ranks) * step
        per_chunk = of.chunk // step
        if per_chunk > 1 and self.layout.shuffle:
            ranks = self._regrouped(ranks, per_chunk * self.group)
        rows = self.first + ranks
        numbers = np.minimum(rows // per_chunk, of.chunks)
        chunks = np.where(numbers < of.chunks, of.chunks_at(numbers), of.chunks)
        places: Ints = chunks * of.chunk + (rows - numbers * per_chunk) * step
        return places

    @property
    def touched(self) -> int:
        """Its rows up to the end of the group that it stops in."""
        per_chunk = self.of.chunk // self.layout.step
        if per_chunk == 1 or not self.layout.shuffle or self.rows == self.span:
            return self.rows
        size, after = per_chunk * self.group, self._sections.searchsorted(self.rows)
        start, stop = self._sections[after - 1 : after + 1].tolist()
        return int(min(stop, start + -(-(self.rows - start) // size) * size))

    @property
    def bin_starts(self) -> tuple[Ints, Ints]:
        """The bins that its pass turns to, and at which ranks. Those may lie outside the slice."""
        of, step = self.of, self.layout.step
        if of.sweeps is not None:
            bins, borders = of.sweeps.sections
            return bins, borders[:-1] * (of.chunk // step) - self.first
        rows = of.borders[:-1] * (of.chunk // step) if of.chunks else _units_before(self.layout.bins, step)
        return np.arange(len(rows)), rows - self.first

    @cached_property
    def _sections(self) -> Ints:
        """The ranks across which no row is moved."""
        return np.unique([0, *self.bin_starts[1].clip(0, self.span), self.span])

    @property
    def stretches(self) -> int:
        """About how many separate stretches of the text its rows come from."""
        return -(-self.rows // (self.of.chunk // self.layout.step))

    def _regrouped(self, ranks: Ints, size: int) -> Ints:
        moved, sections = np.empty_like(ranks), self._sections.searchsorted(ranks, "right")
        for after in np.flatnonzero(np.bincount(sections)).tolist():
            (start, stop), chosen = self._sections[after - 1 : after + 1].tolist(), sections == after
            key = shuffle_key(self.of.key, self.of.number, self.first + start, self.layout.step)
            moved[chosen] = start + shuffled_in_groups(ranks[chosen] - start, stop - start, size, key)
        return moved


def _units_before(bins: tuple[int, ...], unit: int) -> Ints:
    """The chunks or rows of that size before each bin."""
    units: Ints = (np.array([0, *bins]) + unit // 2) // unit
    return units


# Picks a pass's chunk size, given the rows that this draw still wants, or 0 if it is open-ended. None: the
# pass has one length.
ChooseChunk = Callable[[int], int | None]


def one_length(rows: int) -> None:
    """For a pass that shuffles single rows."""


class CorpusCursor:
    """One reading position.

    Attributes:
        finished: The passes behind it.
        cut_short: The corpus's name, once one of those has ended with text unread.
    """

    def __init__(self, seed: int = 0, sweeps: Sweeps | None = None) -> None:
        """`sweeps` are those that its first pass goes on with."""
        self.finished = 0
        self.cut_short: str | None = None
        self._seed = seed
        self._first_sweeps = sweeps
        self._opened = Counter[DrawKey]()  # How many passes each has opened.
        self._pass: Pass | None = None
        self._place = 0  # In that pass, of `_size` places.
        self._size = 1
        self._set_aside: list[Pass] = []  # What the pass has left besides, in chunks too short for a draw.
        self._unread = UnreadSpans.none()
        self._unread_serial = 0
        self._misfit = False  # Whether the pass's chunks waste much of the present length.

    def copy(self) -> "CorpusCursor":
        made = copy(self)
        made._opened = self._opened.copy()
        made._set_aside = self._set_aside.copy()
        return made

    def end_pass(self) -> None:
        """Leave the rest of the open pass to someone else."""
        self.finished += self._pass is not None
        self._pass = None
        self._place = 0

    @property
    def passes(self) -> Fraction:
        return self.finished + Fraction(self._place, self._size)

    def rows_until(self, passes: Fraction, layout: WindowLayout) -> int:
        """How many more rows an unshuffled reading has before it exceeds `passes`."""
        whole, part = divmod(passes - self.finished, 1)
        behind = min(layout.windows, -(-self._place // layout.step))
        return max(0, int(whole * layout.windows + math.floor(part * layout.windows)) - behind)

    def draw(
        self,
        key: DrawKey,
        layout: WindowLayout,
        rows: int,
        choose: ChooseChunk | None = None,
        planned: int | None = None,
        outlook: Outlook | None = None,
    ) -> list[PassSlice]:
        """The next `rows` rows, of which `planned` were known. Without `choose`, the text is unshuffled.

        With an `outlook`, the text is ordered, and its passes are cut into sweeps.
        """
        self._size = layout.size
        planned = rows if planned is None else planned
        choose = choose if layout.shuffle or outlook else None
        slices = self._draw(key, layout, min(rows, planned), planned, choose, outlook)
        slices += self._draw(
            key, layout, max(0, rows - planned), None, choose, outlook and outlook.after(planned)
        )
        return [piece for piece in slices if piece.rows]

    def _draw(
        self,
        key: DrawKey,
        layout: WindowLayout,
        rows: int,
        planned: int | None,
        choose: ChooseChunk | None,
        outlook: Outlook | None,
    ) -> list[PassSlice]:
        slices = self._take_unread(layout, rows) if rows and self._unread.size else []
        done = sum(piece.rows for piece in slices)
        while done < rows:
            wanted = None if planned is None else planned - done
            ahead = outlook and outlook.after(done)
            if self._pass or self._take_up_again(layout):
                assert self._pass is not None
                if self._pass.chunk < layout.step:
                    self._join_unread(self._pass, layout)
            else:
                chunk = choose(wanted or 0) if choose and (wanted or 0) < layout.windows else None
                steady = ahead.steady_rows(rows - done) if ahead else rows - done
                if chunk is None and not self._first_sweeps and (whole := steady // layout.windows):
                    first = self._open(key, layout, bool(choose), None, whole)
                    count = whole * layout.windows
                    slices.append(PassSlice(first, layout, 0, count, self.finished, count))
                    self.finished += whole
                    done += count
                    continue
                self._pass = self._open(key, layout, bool(choose), chunk, 1)
            slices.append(self._take(layout, rows - done, wanted, ahead))
            done += slices[-1].rows
        return slices

    def _take_unread(self, layout: WindowLayout, rows: int) -> list[PassSlice]:
        places = self._unread.rows(layout.step, layout.size if layout.pads else None)
        if not (rows := min(rows, len(places))):
            return []
        key = shuffle_key(self._seed, layout.corpus, self._unread_serial, len(places))
        places = places[shuffled(np.arange(rows), len(places), key)]
        self._unread = self._unread.without(places, layout.step)
        of = Pass(layout.step, rows, 0, key, 0)
        return [PassSlice(of, layout, 0, rows, self._unread_serial, rows, listed=places)]

    def _open(
        self, key: DrawKey, layout: WindowLayout, in_chunks: bool, chunk: int | None, count: int
    ) -> Pass:
        number = self._opened[key]
        self._opened[key] += count
        shuffler = shuffle_key(self._seed, *key)
        if self._misfit or self._unread.size > max(layout.step, 4 * layout.size // _WASTE):
            self.cut_short = layout.corpus
        self._misfit = False
        self._unread = UnreadSpans.none()
        if not in_chunks:
            return Pass(_UNCUT, 0, layout.size, shuffler, number)
        chunks, tail = (layout.windows, 0) if chunk is None else divmod(layout.size, chunk)
        opened = Pass(chunk or layout.step, chunks, tail, shuffler, number, bins=layout.bins)
        sweeps, self._first_sweeps = self._first_sweeps, None
        return replace(opened, sweeps=sweeps, shuffle=layout.shuffle)

    def _take(
        self, layout: WindowLayout, rows: int, planned: int | None, outlook: Outlook | None
    ) -> PassSlice:
        of, step = self._pass, layout.step
        assert of is not None
        per_chunk = of.chunk // step
        total = of.rows(layout)
        self._misfit |= bool(of.chunks) and of.chunk % step * _WASTE > of.chunk
        number, within = divmod(self._place, of.chunk)
        first = min(total, number * per_chunk + min(per_chunk, -(-within // step)))
        span = total - first if planned is None else min(planned, total - first)
        if outlook and of.chunks and span:
            of = self._pass = of.swept(layout, first, min(rows, span), outlook)
        piece = PassSlice(of, layout, first, min(rows, span), self.finished, span)
        if planned is None:  # Small groups, since a longer row can't be cut from what is left unread.
            piece = replace(piece, group=min(max(1, of.chunks // _WASTE), _GROUP_CHUNKS))
        if piece.touched > piece.rows:
            unread = piece.places(np.arange(piece.rows, piece.touched))
            self._unread = self._unread.joined(unread, np.minimum(unread + step, layout.size))
            self._unread_serial = self.finished
        if first + piece.touched == total:
            self._pass, self._place = None, 0
            self.finished += not self._set_aside
        else:
            number, within = divmod(first + piece.touched, per_chunk)
            self._place = number * of.chunk + within * step
        return piece

    def _join_unread(self, of: Pass, layout: WindowLayout) -> None:
        """Go on with those runs of unread chunks that make up a row, and set the others aside."""
        joined = -(-layout.step // of.chunk)
        listed = np.empty(0, np.int64)
        if (count := layout.size // of.chunk) > _MOST_LISTED:
            self._misfit = True
        else:
            unread = np.zeros(count + 1, np.bool_)
            for start in range(-(-self._place // of.chunk), of.chunks, 2**18):
                unread[of.chunks_at(np.arange(start, min(start + 2**18, of.chunks)))] = True
            runs = unread[: count // joined * joined].reshape(-1, joined)
            listed = np.flatnonzero(runs.all(axis=1))
            runs[listed] = False
            if (others := np.flatnonzero(unread[:count])).size:
                self._set_aside.append(replace(of, chunks=len(others), tail=0, listed=others, sweeps=None))
        self._pass = replace(
            of, chunk=joined * of.chunk, chunks=len(listed), tail=0, listed=listed, sweeps=None
        )
        if of.sweeps is not None and len(listed):
            sweeps = of.sweeps.recut(-(-self._place // of.chunk), np.diff(self._pass.borders))
            self._pass = replace(self._pass, sweeps=sweeps)
        self._place = 0

    def _take_up_again(self, layout: WindowLayout) -> bool:
        if self._set_aside and self._set_aside[-1].chunk < layout.step:
            self._set_aside = []
            self._misfit = True
            self.finished += 1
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
