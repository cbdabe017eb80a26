"""Lists of lists as flat NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def running_total(counts: NDArray[Any]) -> Ints:
    """0, then the sum after each count."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each pair, end to end."""
    before = running_total(counts)
    values: Ints = (starts - before[:-1]).repeat(counts)
    values += np.arange(len(values))
    return values
