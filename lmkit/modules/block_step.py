"""One step of generation through a block of Llama's design, in a single call to the CPU kernels.

A step reads every weight once, which pushes the interpreter out of the processor's caches. Calling each layer from
Python then takes a third of the time. `Block.forward` is the plain version, and serves every other case.
"""

from typing import Self

import torch
from torch import Tensor, nn

from lmkit.kernels import Linear, native
from lmkit.kernels._native import ACTIVATIONS
from lmkit.kernels.linear import FEW_ROWS
from lmkit.modules.attention import Attention
from lmkit.modules.block import Block
from lmkit.modules.cache import KeyValueCache
from lmkit.modules.layout import Layout
from lmkit.modules.norms import RMSNorm
from lmkit.modules.unchanged import is_unchanged


class BlockStep:
    """A block's weights and options, as the kernel takes them. Make one with `BlockStep.of`."""

    def __init__(self, block: Block) -> None:
        spec, attention = block.spec, block.attention
        self._attention = attention
        self._weights = (
            block.attention_norm.weight,
            attention.qkv.weight,
            attention.qkv.bias,
            attention._head_gains() if spec.qk_norm else None,
            attention.out.weight,
            block.ffn_norm.weight,
            block.up.weight,
            block.down.weight,
        )
        window = spec.max_positions if attention.window is None else attention.window
        self._options = (attention.heads, window, spec.activation, spec.gated, spec.norm_eps)

    @classmethod
    def of(cls, block: nn.Module) -> Self | None:
        """Return the block's fused step, or None if it has another design, or a plugin or a hook has changed it."""
        if not (isinstance(block, Block) and is_unchanged(block, Block)):
            return None
        spec, layers = block.spec, [layer for layer in block.modules() if layer is not block]
        has_design = spec.pre_norm and spec.scales_scores and spec.activation in ACTIVATIONS and not spec.bias
        has_only_known_layers = block.feed_forward is None and all(
            is_unchanged(layer, Attention, Linear) or (is_unchanged(layer, RMSNorm) and layer.eps == spec.norm_eps)
            for layer in layers
        )
        if not (has_design and has_only_known_layers):
            return None
        has_biases = any(layer.bias is not None for layer in (block.attention.out, block.up, block.down))
        if has_biases or not all(weight.is_contiguous() for weight in block.parameters()):
            return None
        return cls(block)

    def __call__(self, x: Tensor, cache: KeyValueCache, angles: Tensor | None) -> Tensor:
        """Return the block's output for each row's newest token, [rows, width], and add that token to the cache."""
        attention, out = self._attention, torch.empty_like(x)
        stored = cache._storage(attention, x, attention.kv_heads, attention.head_width)
        native.call("block_step", x, out, angles, stored, cache.lengths, self._weights, *self._options)
        return out


def fused_steps(blocks: nn.ModuleList, x: Tensor, layout: Layout) -> list[BlockStep | None]:
    """Return each block's fused step for this pass, or None for a block that must run its `forward`."""
    cache = layout.cache
    is_step = cache is not None and cache.lengths.any() and len(x) == len(cache.lengths) <= FEW_ROWS
    is_plain = layout.sample_keys is None and layout.relative_bias is None and layout.global_counts is None
    if cache is None or not (is_step and is_plain and torch.is_inference_mode_enabled() and native.applies(x)):
        return [None] * len(blocks)
    if blocks not in cache._fused_steps:
        cache._fused_steps[blocks] = [BlockStep.of(block) for block in blocks]
    return cache._fused_steps[blocks]
