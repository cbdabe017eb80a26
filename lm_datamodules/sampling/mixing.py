"""Interleave streams in exact shares.

Of the first r rows of a run in which two streams have a and b rows, the first stream has

    taken(r) = round(r * a / (a + b))

so row r is the first stream's if taken(r + 1) > taken(r). More streams are split into two halves, and each
half's rows are shared out again in the same way. Any row is found directly, with no earlier row drawn, and
in any run of rows a stream is within one row per halving of its share.

A decision cuts a segment short. The next one then rounds from the remainder that each halving had reached,
and not from a half, so that a small share gets its rows however often the mix changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from lm_datamodules.ragged import Ints, running_total

# A remainder is a fraction of a row, in this many bits.
_BITS = 20
_HALF = 1 << _BITS - 1


def apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Split `total` rows by `shares`, which sum to 1, giving spare rows to the largest remainders."""
    counts = [int(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - total * shares[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


class Segments:
    """An epoch as runs of rows, each with fixed shares. `counts[s, i]` is stream i's rows in segment s."""

    def __init__(self, counts: Any) -> None:
        counts = np.atleast_2d(np.asarray(counts, np.int64))
        # A segment keeps its pattern when it is cut short, and its halvings when streams are added later.
        self._patterns = counts
        self._widths = np.full(len(counts), counts.shape[1])
        self._remainders: Ints | None = None  # For each segment, by the stream at which a halving splits.
        self._before = np.vstack([np.zeros_like(counts[0]), counts.cumsum(axis=0)])
        self._bounds = self._before.sum(axis=1)

    @property
    def counts(self) -> Ints:
        return np.diff(self._before, axis=0)

    @property
    def totals(self) -> list[int]:
        return list(self._before[-1].tolist())

    @property
    def rows(self) -> int:
        return int(self._bounds[-1])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's stream, and how many earlier rows that stream has."""
        return self._descend(rows, None)

    def rows_before(self, rows: Ints, streams: Ints) -> Ints:
        """How many of the first `rows[i]` rows `streams[i]` has."""
        return self._descend(rows, streams)[1]

    def counts_before(self, row: int) -> list[int]:
        return self.totals if row == self.rows else self._state_at(row)[1]

    def shares_at(self, row: int) -> list[float]:
        pattern = self._patterns[self._segment_of(row)]
        return list((pattern / max(1, pattern.sum())).tolist())

    def spliced(self, row: int, counts: Ints) -> "Segments":
        """The same first `row` rows, and then segments of `counts`, which may have more streams."""
        last, reached, carried = self._state_at(row)
        width = counts.shape[1]
        if width != self._widths[last]:
            carried = []
        made = Segments(np.vstack([_widened(np.array([reached]), width), counts]))
        earlier = np.full_like(self._patterns, _HALF) if self._remainders is None else self._remainders
        later = np.tile(carried or [_HALF] * width, (len(counts), 1))
        made._remainders = np.vstack([_widened(earlier[: last + 1], width), later])
        made._patterns = np.vstack([_widened(self._patterns[: last + 1], width), counts])
        made._widths = np.append(self._widths[: last + 1], made._widths[1:])
        made._before = np.vstack([_widened(self._before[: last + 1], width), made._before[1:]])
        made._bounds = np.append(self._bounds[: last + 1], made._bounds[1:])
        return made

    def _segment_of(self, row: int) -> int:
        return int(self._bounds[1:-1].searchsorted(row, "right"))

    def _state_at(self, row: int) -> tuple[int, list[int], list[int]]:
        """The row's segment, each stream's rows before it, and each halving's remainder there."""
        segment = self._segment_of(row)
        width = int(self._widths[segment])
        counts = self._before[segment].tolist()
        below = running_total(self._patterns[segment]).tolist()
        remainders = [_HALF] * width if self._remainders is None else self._remainders[segment].tolist()
        halves = [(0, width, row - int(self._bounds[segment]))]
        for low, high, rows in halves:
            if high - low == 1:
                counts[low] += rows
            elif rows:
                middle, total = (low + high) >> 1, below[high] - below[low]
                scaled = rows * (below[middle] - below[low]) + (remainders[middle] * total >> _BITS)
                taken, rest = divmod(scaled, total)
                remainders[middle] = (2 * rest + 1) * _HALF // total
                halves += [(low, middle, taken), (middle, high, rows - taken)]
        return segment, counts, remainders[:width]

    def _descend(self, rows: Ints, wanted: Ints | None) -> tuple[Ints, Ints]:
        """Halve the streams until one is left: the half that has the row, or the half with `wanted`."""
        streams = self._patterns.shape[1]
        if streams == 1 or not rows.size:
            return np.zeros_like(rows), rows
        segments = self._bounds[1:-1].searchsorted(rows, "right")
        first = int(segments.min())
        counts = self._patterns[first : segments.max() + 1]
        # Each segment's rows in the streams below each stream, flattened.
        below = np.column_stack([np.zeros_like(counts[:, 0]), counts.cumsum(axis=1)]).reshape(-1)
        base = (segments - first) * (streams + 1)
        ranks = rows - self._bounds[segments]
        low, high = base, base + self._widths[segments]
        # Python's integers take over where row x share would overflow 64 bits.
        wide = np.int64 if below.max() < 2**31 else object
        for _ in range((streams - 1).bit_length()):
            middle = (low + high) >> 1
            share, total = below[middle] - below[low], np.maximum(below[high] - below[low], 1)
            start = total >> 1
            if self._remainders is not None:
                start = self._remainders[segments, middle - base].astype(wide) * total >> _BITS
            scaled = ranks.astype(wide, copy=False) * share + start
            taken = (scaled // total).astype(np.int64, copy=False)
            in_first = (
                scaled + share >= (taken + 1).astype(wide, copy=False) * total
                if wanted is None
                else wanted + base < middle
            )
            ranks = np.where(in_first, taken, ranks - taken)
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        ranks = self._before[segments, low - base] + ranks
        return low - base, ranks if wanted is None else np.where(wanted == low - base, ranks, 0)


@dataclass(frozen=True)
class SkippedRows:
    """The rows that an epoch skips: `sizes[i]` of its segments' rows, before the row served as `at[i]`."""

    at: Ints
    sizes: Ints

    @classmethod
    def none(cls) -> "SkippedRows":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))

    @cached_property
    def total(self) -> int:
        return int(self.sizes.sum())

    def added(self, row: int, size: int) -> "SkippedRows":
        return SkippedRows(np.append(self.at, row), np.append(self.sizes, size))

    def with_skipped(self, rows: Any) -> Any:
        """From the numbers of rows as they are served to their numbers with the skipped ones counted."""
        if not self.at.size:
            return rows
        return rows + running_total(self.sizes)[self.at.searchsorted(rows, "right")]

    def counts(self, segments: Segments, start: int, stop: int) -> list[int]:
        """How many of the rows served from `start` to `stop` each stream has."""
        first, end = (segments.counts_before(int(self.with_skipped(row))) for row in (start, stop))
        counts, between = np.subtract(end, first), (start < self.at) & (self.at <= stop)
        if between.any():
            width, sizes = len(counts), self.sizes[between]
            starts = (self.at + running_total(self.sizes)[:-1])[between].repeat(width)
            streams = np.tile(np.arange(width), len(sizes))
            after = segments.rows_before(starts + sizes.repeat(width), streams)
            counts -= (after - segments.rows_before(starts, streams)).reshape(-1, width).sum(axis=0)
        return list(counts.tolist())


def _widened(table: Ints, width: int) -> Ints:
    return table if table.shape[1] == width else np.pad(table, [(0, 0), (0, width - table.shape[1])])
