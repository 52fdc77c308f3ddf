"""Counting a forward pass's useful arithmetic: its matrix products on real tokens, and attention to visible keys.

As in published figures, every layer counts at every position, and nothing counts twice for being recomputed.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec

_counted: contextvars.ContextVar[list[float] | None] = contextvars.ContextVar("counted", default=None)


@contextlib.contextmanager
def counting_flops() -> Iterator[list[float]]:
    """Yield a list that receives the FLOPs of each stack and head that runs within the block."""
    counted: list[float] = []
    token = _counted.set(counted)
    try:
        yield counted
    finally:
        _counted.reset(token)


def count_flops(flops: Callable[[], float]) -> None:
    """Add `flops()` to the list of `counting_flops`. Outside that block, the function is not called."""
    if (counted := _counted.get()) is not None:
        counted.append(flops())


def training_cost(model: nn.Module) -> float:
    """Return the FLOPs of a forward and a backward pass, as a multiple of those of the forward pass.

    It is 3 if all weights train. A frozen matrix needs no gradient of its own, and its input needs none either if
    nothing before it trains. The layers are taken to run in the order of their definition.
    """
    forward, backward, has_trained = 0, 0, False
    for layer in model.modules():
        own = [weight for weight in layer.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
        has_trained = has_trained or any(weight.requires_grad for weight in own)
        if not isinstance(layer, nn.Embedding):
            forward += sum(weight.numel() for weight in own)
            backward += sum(weight.numel() * (has_trained + weight.requires_grad) for weight in own)
    return 1 + backward / forward if forward else 3.0


def stack_flops(spec: StackSpec, layout: Layout) -> float:
    """Return the FLOPs of a forward pass. A plugin's attention or feed-forward layer counts as the standard one."""
    lengths, inner = np.diff(layout.offsets), spec.heads * spec.head_width
    keys_and_values = 2 * (spec.kv_heads or spec.heads) * spec.head_width
    weights = spec.width * (2 * inner + keys_and_values + (3 if spec.gated else 2) * spec.ffn_width)
    with_global = 0
    if layout.global_counts is not None:
        weights, with_global = weights + spec.width * keys_and_values, 2 * int(layout.global_counts @ layout.lengths)
    windows = [spec.window_of(layer) for layer in range(spec.layers)]
    pairs = sum(windows.count(each) * (_pairs(lengths, each, spec.causal) + with_global) for each in set(windows))
    return 2.0 * spec.layers * weights * int(layout.offsets[-1]) + 4.0 * inner * pairs


def cross_attention_flops(spec: StackSpec, query_offsets: np.ndarray, sources: Layout) -> float:
    """Return the FLOPs of a decoder's cross-attention. `query_offsets` says where each source's target starts."""
    inner = spec.heads * spec.head_width
    inputs = spec.width * int(query_offsets[-1]) + (spec.source_width or 0) * int(sources.offsets[-1])
    return 4.0 * spec.layers * inner * (inputs + int(np.diff(query_offsets) @ sources.lengths))


def _pairs(lengths: np.ndarray, window: int | None, causal: bool) -> int:
    """Return the number of query-key pairs in sequences of these lengths."""
    reach = lengths - 1 if window is None else np.minimum(window, lengths - 1)
    behind = reach * lengths - reach * (reach + 1) // 2
    return int((lengths + behind * (1 if causal else 2)).sum())
