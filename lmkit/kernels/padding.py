"""Conversion between packed tensors, which have a row for each real token, and right-padded ones."""

import functools

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.transfer import to_device


class Padding:
    """The positions of the real tokens in a right-padded [sequences, length] tensor.

    Args:
        lengths: The number of real tokens in each sequence.
        device: Where the tensors to convert are.
        length: The padded length. By default, it is that of the longest sequence.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device, length: int | None = None) -> None:
        self.lengths, self.device = lengths, device
        self.length = int(lengths.max()) if length is None else length
        self.is_needed = bool(lengths.min() < self.length)  # False if no position is padding

    @functools.cached_property
    def is_real_on_host(self) -> np.ndarray:
        """[sequences, length]: whether each position holds a real token."""
        return np.arange(self.length) < self.lengths[:, None]

    @property
    def is_real(self) -> Tensor:
        """[sequences, length]: whether each position holds a real token, on the device."""
        return to_device(self.is_real_on_host, self.device)

    @functools.cached_property
    def _real_indices(self) -> Tensor:
        return to_device(np.flatnonzero(self.is_real_on_host), self.device)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert [tokens, ...] to [sequences, length, ...], with zeros for padding."""
        shape = (len(self.lengths), self.length)
        if self.is_needed:
            zeros = packed.new_zeros(shape[0] * shape[1], *packed.shape[1:])
            packed = zeros.index_copy_(0, self._real_indices, packed)
        return packed.unflatten(0, shape)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert [sequences, length, ...] to [tokens, ...]."""
        flat = padded.flatten(0, 1)
        return flat.index_select(0, self._real_indices) if self.is_needed else flat

    def pack_heads(self, by_head: Tensor) -> Tensor:
        """Convert [sequences, heads, length, dim] to [tokens, heads * dim], leaving out the padding.

        The input may also have each sequence cut into equal blocks: [sequences * blocks, heads, block length, dim].
        """
        return self.pack(by_head.transpose(1, 2).reshape(len(self.lengths), self.length, -1))
