"""The keys and values of earlier tokens, for generation."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels import to_device


class KeyValueCache:
    """The first forward pass takes whole prompts, of any lengths. Each later one takes one token a row."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.lengths, self.capacity = np.zeros(rows, np.int64), capacity
        self._stored: dict[nn.Module, Tensor] = {}  # for each layer: [rows, 2 kv_heads, capacity, dim]
        self._masks_at = self.lengths
        self._masks: dict[int | None, tuple[int, Tensor | None]] = {}

    def store(self, layer: nn.Module, qkv: Tensor, places: tuple[Tensor, Tensor], heads: int, kv_heads: int) -> None:
        """`places` are the row and the position of each packed token."""
        new = qkv.unflatten(1, (heads + 2 * kv_heads, -1))[:, heads:]
        if layer not in self._stored:
            self._stored[layer] = new.new_zeros(len(self.lengths), 2 * kv_heads, self.capacity, new.size(2))
        self._stored[layer][places[0], :, places[1]] = new

    def attend(self, layer: nn.Module, qkv: Tensor, heads: int, window: int | None) -> Tensor:
        """[rows, heads * dim] for each row's newest token, which has been stored."""
        if len(qkv) != len(self.lengths):
            raise ValueError("after the prompts, a cache takes one token a row")
        if self._masks_at is not self.lengths:
            self._masks_at, self._masks = self.lengths, {}
        if window not in self._masks:  # the layers of a step share it
            distances = self.lengths[:, None] - np.arange(self.lengths.max() + 1)
            visible = (distances >= 0) & (distances <= (self.capacity if window is None else window))
            mask = None if visible.all() else to_device(visible[:, None, None], qkv.device)
            self._masks[window] = (visible.shape[1], mask)
        length, mask = self._masks[window]
        keys, values = self._stored[layer][:, :, :length].chunk(2, dim=1)
        rows, kv_heads, _, dim = keys.shape
        queries = qkv[:, : heads * dim].reshape(rows, kv_heads, -1, dim)  # a group's heads stand as its queries
        return F.scaled_dot_product_attention(queries, keys, values, mask).reshape(rows, -1)

    def keep(self, rows: list[int]) -> None:
        """Forget the other rows."""
        self.lengths = self.lengths[rows]
        self._stored = {layer: stored[rows] for layer, stored in self._stored.items()}
