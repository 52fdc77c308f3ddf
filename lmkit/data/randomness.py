"""Random numbers that are computed from counters such as (seed, epoch, index), without any generator state."""

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(value: np.ndarray) -> np.ndarray:
    """Mix the bits of each uint64 with SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def keys(*counters: ArrayLike) -> np.ndarray:
    """Hash integers such as (seed, epoch, index) into random 64-bit numbers. The same integers give the same numbers.

    Args:
        counters: Integers, or arrays of integers that broadcast together.

    Returns:
        A uint64 array of the broadcast shape, or of the shape [1] if all counters are single integers.
    """
    key = np.zeros(1, np.uint64)
    for counter in counters:
        key = _scramble(key + _GOLDEN + np.asarray(counter).astype(np.uint64))
    return key


def permuted(positions: ArrayLike, size: int, seed: int, epoch: int) -> np.ndarray:
    """Return the entries at `positions` of a random permutation of `range(size)`, without building the permutation.

    The seed and the epoch choose the permutation. A Feistel network permutes the numbers below the next power of four,
    and is applied again to each result that is not below `size` (cycle walking).
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 4) // 2)
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = keys(seed, epoch, size, np.arange(6))
    values = np.asarray(positions).astype(np.uint64)
    unsettled = np.arange(len(values))
    while len(unsettled):
        left, right = values[unsettled] >> half, values[unsettled] & low
        for key in round_keys:
            left, right = right, left ^ (_scramble(right + key) & low)
        values[unsettled] = left << half | right
        unsettled = unsettled[values[unsettled] >= size]
    return values.astype(np.int64)
