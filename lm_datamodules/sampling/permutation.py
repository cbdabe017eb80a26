"""A keyed shuffle with no table: any position of any pass costs the same, for a trillion windows or ten.

Checkpoints record positions in this order, so the constants and the arithmetic here never change.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

# Fewer bits leave the round function too few inputs to shuffle a handful of windows evenly.
_MIN_BITS = 6
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_ROUND_CONSTANTS = [np.array(number * GOLDEN_GAMMA % 2**64, np.uint64) for number in range(1, 9)]
# Arrays, because NumPy would convert scalars again on each of the many small operations.
_SHIFTS = [np.array(shift, np.uint64) for shift in (30, 27, 31)]
_MULTIPLIERS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def shuffle_key(*parts: object) -> int:
    """Hash the parts into a 64-bit key. Adding them would give (seed 1, pass 0) the key of (0, 1)."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def shuffled(positions: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Map positions in an endless stream to indexes under `size`, in a fresh order on every pass."""
    passes, offsets = np.divmod(positions, size)
    keys = _scramble(_scramble(passes.view(np.uint64) + np.uint64(GOLDEN_GAMMA)) ^ np.uint64(key))
    bits = max(_MIN_BITS, (size - 1).bit_length())
    indexes = _feistel(offsets.view(np.uint64), keys, bits)
    # Cycle walking: the network permutes 2**bits values, so step on until back under `size`.
    outside = np.flatnonzero(indexes >= size)
    while outside.size:
        walked = indexes[outside] = _feistel(indexes[outside], keys[outside], bits)
        outside = outside[walked >= size]
    return indexes.view(np.int64)


def shuffled_in_bins(positions: NDArray[np.int64], borders: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    """As `shuffled` for a size of `borders[-1]`, but no index crosses a border."""
    passes, offsets = np.divmod(positions, borders[-1])
    indexes, bins = np.empty_like(offsets), borders.searchsorted(offsets, "right")
    for after in np.flatnonzero(np.bincount(bins)).tolist():
        (start, stop), chosen = borders[after - 1 : after + 1].tolist(), bins == after
        within = passes[chosen] * (stop - start) + offsets[chosen] - start
        indexes[chosen] = start + shuffled(within, stop - start, shuffle_key(key, after))
    return indexes


def shuffled_in_groups(indexes: NDArray[np.int64], count: int, size: int, key: int) -> NDArray[np.int64]:
    """Shuffle the indexes under `count` in groups of `size`. The last group may be smaller."""
    whole, indexes = count // size * size, indexes.copy()
    last = indexes >= whole
    if not last.all():
        indexes[~last] += shuffled(indexes[~last], size, key) - indexes[~last] % size
    if last.any():
        indexes[last] = whole + shuffled(indexes[last] - whole, count - whole, key)
    return indexes


def _feistel(values: NDArray[np.uint64], keys: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    right_bits = bits // 2
    left_bits = bits - right_bits
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for constant in _ROUND_CONSTANTS:
        noise = right + constant
        noise ^= keys
        _scramble(noise)
        # Addition, because a network built on xor reaches only the even permutations.
        noise += left
        noise &= np.uint64((1 << left_bits) - 1)
        left, right, left_bits, right_bits = right, noise, right_bits, left_bits
    right |= left << np.uint64(right_bits)
    return right


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, in place."""
    values ^= values >> _SHIFTS[0]
    values *= _MULTIPLIERS[0]
    values ^= values >> _SHIFTS[1]
    values *= _MULTIPLIERS[1]
    values ^= values >> _SHIFTS[2]
    return values
