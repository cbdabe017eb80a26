"""A run that reads part of a pass over an ordered text takes the same share of every bin, in order.

A pass is cut into sweeps. Each goes through the bins once, and takes as many chunks as the run is forecast to
read. So the pass still holds every chunk once, and a run that is lengthened sweeps through the unread ones.

    bins     a a a a b b b b c c c c
    pass     a b c|a a b b c c|a b c      a run of 3 chunks, lengthened to 9, and then the rest

When the forecast changes within a sweep, the chunks behind stay, and the bins ahead give less or more.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lm_datamodules.ragged import Ints, running_total

NO_END = 2**62
# The bins ahead give up to this many times what their sweep had planned. More takes another sweep.
_MOST_STRETCH = 2


class Stretch(NamedTuple):
    """A position's rows up to the `stop`-th have one length: `step` places each, and `windows` in a pass."""

    stop: int
    step: int
    windows: int


class Forecast(NamedTuple):
    """What was still to be drawn from a position, as planned when it had given `rank` rows."""

    rank: int
    stretches: tuple[Stretch, ...]

    @property
    def stop(self) -> int:
        return self.stretches[-1].stop if self.stretches else self.rank

    def from_rank(self, rank: int) -> "Forecast":
        return Forecast(rank, tuple(stretch for stretch in self.stretches if stretch.stop > rank))

    def chunks(self, chunk: int, packed_rows: int | None) -> int:
        """How many of a pass's chunks its rows take. A packed pass has `packed_rows` at its own length."""
        total = Fraction(0)
        start = self.rank
        for stop, step, windows in self.stretches:
            rows = stop - start
            if packed_rows is not None:
                total += Fraction(rows * packed_rows, windows)
            elif step > chunk:
                total += rows * math.ceil(step / chunk)
            else:
                # A change of length passes over less than one row.
                total += Fraction(rows + (start > self.rank), chunk // step)
            start = stop
        return math.ceil(total)


def with_forecast(forecasts: Sequence[Forecast], new: Forecast) -> tuple[Forecast, ...]:
    """`new` replaces those from its rank on, and is left out if it says nothing new."""
    kept = tuple(forecast for forecast in forecasts if forecast.rank < new.rank)
    return kept if kept and kept[-1].from_rank(new.rank) == new else (*kept, new)


class Outlook(NamedTuple):
    """A position's forecasts, the first of which has rank 0, and the rows that it has given."""

    forecasts: Sequence[Forecast]
    rank: int

    def after(self, rows: int) -> "Outlook":
        return Outlook(self.forecasts, self.rank + rows)

    def within(self, rows: int) -> Sequence[Forecast]:
        """The forecasts that hold for some of the next so many rows."""
        rank_of = attrgetter("rank")
        first = bisect_right(self.forecasts, self.rank, key=rank_of) - 1
        return self.forecasts[first : bisect_left(self.forecasts, self.rank + rows, key=rank_of)]

    def steady_rows(self, rows: int) -> int:
        """How many of the next so many rows come before the forecast ends or changes."""
        present, *later = self.within(rows)
        ranks = [present.stop, *(forecast.rank for forecast in later)]
        return min([rows, *(rank - self.rank for rank in ranks if rank > self.rank)])


def _no_sections() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Sweeps:
    """The order of a pass whose bins have `sizes` chunks. What no sweep has taken yet comes last, bin by bin.

    Attributes:
        goal: The chunks that each bin will have given after the last sweep, as that was first planned.
        bins: The bin of each section of the sweeps. A section is its bin's next `counts` chunks.
        since: The rank of the forecast that the last sweep is fitted to.
    """

    sizes: Ints
    goal: Ints
    bins: Ints = field(default_factory=_no_sections)
    counts: Ints = field(default_factory=_no_sections)
    since: int | None = None

    @classmethod
    def none(cls, sizes: Ints) -> "Sweeps":
        return cls(sizes, np.zeros_like(sizes))

    @property
    def stop(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def sections(self) -> tuple[Ints, Ints]:
        """Of the whole pass: each section's bin, and the chunks before each and then all of them."""
        whole = self._taking(self.sizes - self._taken)
        return whole.bins, running_total(whole.counts)

    def in_bin_order(self, numbers: Ints) -> Ints:
        """Where the chunks in these places would be if each bin were read to its end before the next."""
        places: Ints = numbers + self._shifts[self.sections[1].searchsorted(numbers, "right") - 1]
        return places

    def section_end(self, at: int) -> int:
        """The first border of a section from `at` on."""
        borders = self.sections[1]
        return int(borders[borders.searchsorted(at)])

    def extended(self, count: int) -> "Sweeps":
        """With one more sweep, of `count` chunks or all that are left."""
        shares = _shared_out(count, self.sizes - self._taken)
        return replace(self._taking(shares), goal=self._taken + shares)

    def refitted(self, at: int, count: int) -> "Sweeps":
        """With the last sweep ending `count` chunks after `at`, if the bins ahead can give those."""
        kept = self._cut(at)
        shares = kept._left
        spare = np.where(shares > 0, self.sizes - kept._taken - shares, 0)
        planned = int(shares.sum())
        if count <= planned:
            shares = _shared_out(count, shares)
        elif count <= min(_MOST_STRETCH * planned, planned + int(spare.sum())):
            shares = shares + _shared_out(count - planned, spare)
        return kept._taking(shares)

    def recut(self, at: int, sizes: Ints) -> "Sweeps":
        """For what is unread at `at`, cut anew into bins of `sizes` chunks. The sweep goes on where it is."""
        kept = self._cut(at)
        fractions = kept._left / np.maximum(1, self.sizes - kept._taken)
        return Sweeps(sizes, np.ceil(fractions * sizes).astype(np.int64))

    @cached_property
    def _taken(self) -> Ints:
        taken = np.zeros_like(self.sizes)
        np.add.at(taken, self.bins, self.counts)
        return taken

    @property
    def _left(self) -> Ints:
        """What the last sweep's goal still asks of the bin that it is in, and of the later ones."""
        left: Ints = np.maximum(0, self.goal - self._taken)
        left[: self.bins[-1] if len(self.bins) else 0] = 0
        return left

    @cached_property
    def _shifts(self) -> Ints:
        bins, borders = self.sections
        order = bins.argsort(kind="stable")
        starts = np.empty_like(bins)
        starts[order] = running_total(np.diff(borders)[order])[:-1]
        return starts - borders[:-1]

    def _cut(self, at: int) -> "Sweeps":
        counts = np.diff(np.minimum(running_total(self.counts), at))
        return replace(self, bins=self.bins[counts > 0], counts=counts[counts > 0])

    def _taking(self, shares: Ints) -> "Sweeps":
        bins = np.flatnonzero(shares)
        return replace(self, bins=np.append(self.bins, bins), counts=np.append(self.counts, shares[bins]))


def _shared_out(count: int, sizes: Ints) -> Ints:
    """The same share of each of `sizes`, to within one, with `count` in all."""
    total = int(sizes.sum())
    if count >= total:
        return sizes
    before = running_total(sizes).astype(object)  # The products may not fit in 64 bits.
    shares: Ints = np.diff((before * count + total // 2) // total).astype(np.int64)
    return shares
