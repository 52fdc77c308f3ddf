"""Random numbers inside a forward pass that depend on the sample, and not on the batch or the rank that it is in."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lmkit.data.randomness import keys
from lmkit.kernels import to_device

_sample_keys: contextvars.ContextVar[tuple[np.ndarray, Iterator[int]]] = contextvars.ContextVar("sample_keys")


@contextlib.contextmanager
def keyed_dropout(seed: int, update: int, sample_ids: np.ndarray) -> Iterator[None]:
    """Within the block, a sample's dropout and `keyed_uniform` depend only on the seed, the update and its id."""
    token = _sample_keys.set((keys(seed, update, sample_ids), itertools.count()))
    try:
        yield
    finally:
        _sample_keys.reset(token)


def draw_sample_keys(rows: int) -> np.ndarray:
    """Return a new 64-bit seed, as for dropout, for each of the `rows` sequences in the current batch.

    A sample may have several sequences, as in multiple choice. The seeds derive from the samples' ids. Outside
    `keyed_dropout`, or if `rows` is no multiple of the number of samples, they come from torch's generator.
    """
    samples, calls = _sample_keys.get((np.empty(0, np.uint64), itertools.count()))
    if not len(samples) or rows % len(samples):
        return keys(torch.randint(2**62, (rows,)).numpy())
    return keys(samples[:, None], next(calls), np.arange(rows // len(samples))).reshape(-1)


def keyed_uniform(like: Tensor) -> Tensor:
    """Return uniform random numbers in [0, 1) that do not depend on how the samples are batched.

    Use it in place of `torch.rand` in a criterion or in a model's `forward`. A number depends only on the seed,
    the update, the sample, its position, and how many draws came before in this pass. So a split batch and any
    number of ranks give the same result. Inside a block, use `Layout.uniform` instead.

    Args:
        like: A tensor of shape [batch] or [batch, length, ...], such as `src_tokens`. The result is float32, with
            its shape and on its device.
    """
    numbers = keys(draw_sample_keys(len(like))[:, None], np.arange(math.prod(like.shape[1:])))
    return to_device(unit_interval(numbers).reshape(like.shape), like.device)


def unit_interval(random_bits: np.ndarray) -> np.ndarray:
    """Convert 64-bit random integers to float32 numbers in [0, 1)."""
    return (random_bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24)
