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
from numpy.typing import NDArray


def apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Split `total` rows by `shares`, which sum to 1, giving spare rows to the largest remainders."""
    counts = [int(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - total * shares[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


def interleave(rows: NDArray[np.int64], counts: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row of an epoch with `counts` rows per stream: its stream, and its rank within that stream."""
    if len(counts) == 1 or not rows.size:
        return np.zeros_like(rows), rows
    half = len(counts) // 2
    share, total = sum(counts[:half]), sum(counts)
    # Python's integers take over where row x share would overflow 64 bits.
    wide = rows if total < 2**31 else rows.astype(object)
    before = np.asarray(_taken(wide, share, total), dtype=np.int64)
    in_first = np.asarray(_taken(wide + 1, share, total), dtype=np.int64) > before
    streams, ranks = np.empty_like(rows), np.empty_like(rows)
    streams[in_first], ranks[in_first] = interleave(before[in_first], counts[:half])
    later, ranks[~in_first] = interleave((rows - before)[~in_first], counts[half:])
    streams[~in_first] = later + half
    return streams, ranks


def counts_before(row: int, counts: Sequence[int]) -> list[int]:
    """How many of the epoch's first `row` rows each stream gives."""
    if len(counts) == 1:
        return [row]
    half = len(counts) // 2
    before = _taken(row, sum(counts[:half]), sum(counts))
    return counts_before(before, counts[:half]) + counts_before(row - before, counts[half:])


def _taken(rows: Any, share: int, total: int) -> Any:
    return (rows * share + total // 2) // total
