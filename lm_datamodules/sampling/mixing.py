"""Interleave streams in exact shares.

Of the first r rows of a run in which two streams have a and b rows, the first stream has

    taken(r) = round(r * a / (a + b))

so row r is the first stream's if taken(r + 1) > taken(r). More streams are split into two halves, and each
half's rows are shared out again in the same way. Any row is found directly, with no earlier row drawn, and
in any run of rows a stream is within one row per halving of its share.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from lm_datamodules.ragged import Ints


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
        self._before = np.vstack([np.zeros_like(counts[0]), counts.cumsum(axis=0)])
        self._bounds = self._before.sum(axis=1)
        self.totals: list[int] = self._before[-1].tolist()
        self.rows = int(self._bounds[-1])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's stream, and how many earlier rows that stream has."""
        return self._descend(rows, None)

    def rows_before(self, rows: Ints, streams: Ints) -> Ints:
        """How many of the first `rows[i]` rows `streams[i]` has."""
        return self._descend(rows, streams)[1]

    def counts_before(self, row: int) -> list[int]:
        streams = np.arange(len(self.totals))
        return (
            self.totals
            if row == self.rows
            else list(self.rows_before(np.full_like(streams, row), streams).tolist())
        )

    def _descend(self, rows: Ints, wanted: Ints | None) -> tuple[Ints, Ints]:
        """Halve the streams until one is left: the half that has the row, or the half with `wanted`."""
        streams = len(self.totals)
        if streams == 1 or not rows.size:
            return np.zeros_like(rows), rows
        segments = self._bounds[1:-1].searchsorted(rows, "right")
        first = int(segments.min())
        counts = np.diff(self._before[first : segments.max() + 2], axis=0)
        # Each segment's rows in the streams below each stream, flattened.
        below = np.column_stack([np.zeros_like(counts[:, 0]), counts.cumsum(axis=1)]).reshape(-1)
        base, ranks = (segments - first) * (streams + 1), rows - self._bounds[segments]
        low, high = base, base + streams
        # Python's integers take over where row x share would overflow 64 bits.
        wide = np.int64 if below.max() < 2**31 else object
        for _ in range((streams - 1).bit_length()):
            middle = (low + high) >> 1
            share, total = below[middle] - below[low], np.maximum(below[high] - below[low], 1)
            scaled = ranks.astype(wide, copy=False) * share + (total >> 1)
            taken = (scaled // total).astype(np.int64, copy=False)
            in_first = (
                scaled + share >= (taken + 1).astype(wide, copy=False) * total
                if wanted is None
                else wanted + base < middle
            )
            ranks = np.where(in_first, taken, ranks - taken)
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        return low - base, self._before[segments, low - base] + ranks
