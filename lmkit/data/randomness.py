"""Randomness as a pure function of counters such as (seed, epoch, index). There is no global generator."""

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(value: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def keys(*counters: ArrayLike) -> np.ndarray:
    """64 random bits for each combination of the counters, which broadcast. At least one-dimensional."""
    key = np.zeros(1, np.uint64)
    for counter in counters:
        key = _scramble(key + _GOLDEN + np.asarray(counter).astype(np.uint64))
    return key


def permuted(positions: ArrayLike, size: int, seed: int, epoch: int) -> np.ndarray:
    """What stands at `positions` in a random order of `range(size)`, without building that order.

    A Feistel network permutes the next power of four; values that land beyond `size` go through it again.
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
