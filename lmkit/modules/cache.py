"""The key-value cache, which spares generation from recomputing earlier tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels import native, to_device
from lmkit.kernels.attention.mask import bias_at
from lmkit.kernels.attention.step import native_attention_step

_SPARE = 16  # the fewest positions by which the storage grows


class KeyValueCache:
    """The keys and values of the tokens so far, for each attention layer.

    The first forward pass takes whole prompts, of any lengths. Each later pass takes one token for each row.

    Args:
        rows: The number of prompts.
        capacity: The most tokens that a row will have.

    Attributes:
        source: What an encoder-decoder keeps of its encoder's output. The cache never copies or reorders it.
        source_rows: [rows], the index of the source that each row reads, or None for a causal model.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.lengths, self.capacity = np.zeros(rows, np.int64), capacity
        self.source: Any = None
        self.source_rows: np.ndarray | None = None
        self._stored: dict[nn.Module, Tensor] = {}  # for each layer: [rows, 2 kv_heads, room, dim]
        self._fused_steps: dict[nn.Module, list[Any]] = {}  # what `block_step.fused_steps` has prepared
        self._masks_at = self.lengths
        self._masks: dict[int | None, _StepMask] = {}  # by window, for the step at `_masks_at`

    def store(self, layer: nn.Module, qkv: Tensor, places: tuple[Tensor, Tensor], heads: int, kv_heads: int) -> None:
        """Store an attention layer's new keys and values, from its fused projection `qkv`, [tokens, width].

        `places` has each token's batch index and its position in the sequence.
        """
        new = qkv.unflatten(1, (heads + 2 * kv_heads, -1))[:, heads:]
        self._storage(layer, qkv, kv_heads, new.size(2))[places[0], :, places[1]] = new

    def _storage(self, layer: nn.Module, new: Tensor, kv_heads: int, dim: int) -> Tensor:
        """Return the layer's keys and values, with room for a token for each row of `new`. It grows as needed."""
        rows = len(self.lengths)
        needed = int(self.lengths.max()) + len(new) - rows + 1  # each of the other rows has at least one new token
        room = min(needed + max(needed // 2, _SPARE), self.capacity)
        if layer not in self._stored:
            self._stored[layer] = new.new_zeros(rows, 2 * kv_heads, room, dim)
        elif (present := self._stored[layer].size(2)) < needed:
            self._stored[layer] = F.pad(self._stored[layer], (0, 0, 0, room - present))
        return self._stored[layer]

    def read(self, layer: nn.Module, new_tokens: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [rows, kv_heads, length, dim], including those just stored."""
        self._require_one_token_a_row(new_tokens)
        keys, values = self._stored[layer][:, :, : int(self.lengths.max()) + 1].chunk(2, dim=1)
        return keys, values

    def _require_one_token_a_row(self, new_tokens: int) -> None:
        if new_tokens != len(self.lengths):
            raise ValueError("after the prompts, a cache takes one token a row")

    def attend(
        self, layer: nn.Module, qkv: Tensor, heads: int, kv_heads: int, window: int | None, bias: Tensor | None = None
    ) -> Tensor:
        """Store each sequence's newest token, and return its attention output over the cache, [batch, heads * dim].

        `qkv` is that token's fused projection. `window` limits how far back it attends, and `bias` is a score bias by
        relative distance.
        """
        self._require_one_token_a_row(len(qkv))
        if native.applies(qkv) and not qkv.requires_grad:
            stored = self._storage(layer, qkv, kv_heads, qkv.size(1) // (heads + 2 * kv_heads))
            return native_attention_step(qkv, stored, self.lengths, heads, window, bias)
        self.store(layer, qkv, self._step_mask(window, qkv.device).places, heads, kv_heads)
        keys, values = self.read(layer, len(qkv))
        rows, _, length, dim = keys.shape
        queries = qkv[:, : heads * dim].reshape(rows, kv_heads, -1, dim)  # a group's heads stand as its queries
        mask = self._step_mask(window, qkv.device).visible
        if bias is not None:
            distances, visible = self.distances_and_visibility(window, qkv.device)
            mask = torch.where(visible, bias_at(bias.to(qkv.dtype), distances), -torch.inf)
            mask = mask.reshape(rows, kv_heads, -1, length)
        return F.scaled_dot_product_attention(queries, keys, values, mask).reshape(rows, -1)

    def distances_and_visibility(self, window: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each cached key's position relative to the newest token, and whether that token may attend to it.

        The shapes are [batch, 1, keys] and [batch, 1, 1, keys]. `window` is the attention window, or None.
        """
        distances, visible, _ = self._step_mask(window, device)
        on_device = to_device(distances[:, None], device)
        return on_device, torch.ones_like(on_device[:, None], dtype=torch.bool) if visible is None else visible

    def _step_mask(self, window: int | None, device: torch.device) -> "_StepMask":
        if self._masks_at is not self.lengths:
            self._masks_at, self._masks = self.lengths, {}
        if window not in self._masks:  # the layers of a step share it
            distances = np.arange(self.lengths.max() + 1) - self.lengths[:, None]
            visible = (distances <= 0) & (-distances <= (self.capacity if window is None else window))
            mask = None if visible.all() else to_device(visible[:, None, None], device)
            places = to_device(np.arange(len(self.lengths)), device), to_device(self.lengths, device)
            self._masks[window] = _StepMask(distances, mask, places)
        return self._masks[window]

    def keep(self, rows: Sequence[int] | np.ndarray) -> None:
        """Go on with the sequences at these batch indices, in this order. An index may repeat, as in beam search.

        With an encoder, the rows of one source must stay adjacent, and the sources must stay in order.
        """
        rows = np.asarray(rows, np.int64)
        grows, self.lengths = len(rows) > len(self.lengths), self.lengths[rows]
        if self.source_rows is not None:
            self.source_rows = self.source_rows[rows]
        moved = np.arange(len(rows)) if grows else np.flatnonzero(rows != np.arange(len(rows)))
        filled = int(self.lengths.max(initial=0))
        is_ragged = bool((self.lengths != filled).any())
        for layer, old in self._stored.items():
            new = old[: len(rows)]
            if grows:  # beside a longer row, a row's unused positions are read and masked, so they must not be NaN
                new = (old.new_zeros if is_ragged else old.new_empty)(len(rows), *old.shape[1:])
            if len(moved):
                _copy_rows(old[:, :, :filled], rows[moved], new[:, :, :filled], moved)
            self._stored[layer] = new


def _copy_rows(source: Tensor, source_rows: np.ndarray, target: Tensor, target_rows: np.ndarray) -> None:
    """Do `target[target_rows] = source[source_rows]`. The two tensors may share their memory."""
    if source.is_cpu and source.dtype == torch.float32 and not source.requires_grad:
        target.numpy()[target_rows] = source.numpy()[source_rows]  # NumPy copies whole runs, and is 4 times as fast
        return
    with torch.inference_mode(target.is_inference()):
        target[to_device(target_rows, target.device)] = source[to_device(source_rows, source.device)]


class _StepMask(NamedTuple):
    distances: np.ndarray  # [rows, keys]: the position of each key minus that of the newest token
    visible: Tensor | None  # [rows, 1, 1, keys]; None if every key is visible
    places: tuple[Tensor, Tensor]  # each [rows]: the newest tokens' rows and positions
