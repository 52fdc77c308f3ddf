"""LoRA (Hu et al., 2021): a frozen matrix plus a trained product of two thin ones. Also trained rows for new tokens.

A layer is changed in place. Its parameter `weight` becomes `weight_base`, and new parameters hold the update. The
attribute `weight` is then the sum of both, so code that reads it in place of calling the layer gets the update too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels.linear import Linear, low_rank_linear

# What follows the name of a weight in the names of the parameters that replace it.
BASE, LORA_A, LORA_B, ROWS = "_base", "_lora_a", "_lora_b", "_rows"

# For each projection of a fused layer, such as the queries': its number of rows, and whether it has an adapter.
Parts = Sequence[tuple[int, bool]]


def expanded(lora_b: Tensor, parts: Parts) -> Tensor:
    """Return the block-diagonal matrix [outputs, adapters * rank] that applies each part's B to its own A.

    `lora_b` is [rows of the adapted parts, rank]: the B of each, one below the other.
    """
    if len(parts) == 1:
        return lora_b
    adapted = iter(lora_b.split([rows for rows, has_adapter in parts if has_adapter]))
    blocks = [next(adapted) if has_adapter else lora_b.new_zeros(rows, 0) for rows, has_adapter in parts]
    matrix: Tensor = torch.block_diag(*blocks)  # type: ignore[no-untyped-call, unused-ignore]
    return matrix


def with_adapter(base: Tensor, lora_a: Tensor, lora_b: Tensor, parts: Parts, scale: float) -> Tensor:
    """Return the merged weight, `base + scale * B @ A` for each part. `lora_a` is [adapters * rank, inputs]."""
    return torch.addmm(base, expanded(lora_b, parts), lora_a, alpha=scale)


def with_rows(base: Tensor, rows: Tensor, first: int) -> Tensor:
    """Return a copy of `base` with `rows` added to its rows from `first` on."""
    end = first + len(rows)
    return torch.cat([base[:first], base[first:end] + rows, base[end:]])


def add_adapter(layer: nn.Module, name: str, parts: Parts, rank: int, scale: float) -> None:
    """Give the layer's matrix `name`, [outputs, inputs], an adapter for each chosen part. Its value stays the same."""
    base = _set_aside(layer, name)
    sizes, bound = [rows for rows, has_adapter in parts if has_adapter], base.size(1) ** -0.5
    lora_a = torch.empty(len(sizes) * rank, base.size(1), dtype=base.dtype).uniform_(-bound, bound)
    layer.register_parameter(name + LORA_A, nn.Parameter(lora_a))
    layer.register_parameter(name + LORA_B, nn.Parameter(torch.zeros(sum(sizes), rank, dtype=base.dtype)))
    vars(layer).update(lora_parts=tuple(map(tuple, parts)), lora_scale=scale)
    _change_class(layer, _with_adapter_class, name)


def add_rows(owners: Sequence[tuple[nn.Module, str]], rows: range) -> None:
    """Make some rows of a frozen weight trainable. `owners` has each layer that shares it, with its name there."""
    weight = getattr(*owners[0])
    update = nn.Parameter(torch.zeros(len(rows), *weight.shape[1:], dtype=weight.dtype))
    for layer, name in owners:
        _set_aside(layer, name)
        layer.register_parameter(name + ROWS, update)
        vars(layer)["trained_rows"] = slice(rows.start, rows.stop)
        _change_class(layer, _with_rows_class, name)


def stored_weight(layer: nn.Module) -> Tensor:
    """Return the layer's weight without any update. Reading its shape from this spares computing the sum."""
    weight: Tensor = getattr(layer, f"weight{BASE}") if hasattr(layer, f"weight{BASE}") else layer.weight  # type: ignore[assignment]
    return weight


def _change_class(layer: nn.Module, subclass_of: Callable[[type, str], type], name: str) -> None:
    """Make the layer an instance of a subclass, in place, so that whatever refers to it sees the change."""
    layer.__class__ = subclass_of(type(layer), name)


def _set_aside(layer: nn.Module, name: str) -> Tensor:
    base = layer._parameters.pop(name)
    assert base is not None
    layer._parameters[name + BASE] = base
    return base


@functools.cache
def _with_adapter_class(original: Any, name: str) -> Any:
    def merged(layer: Any) -> Tensor:
        base, lora_a, lora_b = (getattr(layer, name + suffix) for suffix in (BASE, LORA_A, LORA_B))
        return with_adapter(base, lora_a, lora_b, layer.lora_parts, layer.lora_scale)

    members: dict[str, Any] = {name: property(merged)}
    if original.forward in (nn.Linear.forward, Linear.forward):  # any other `forward` reads the merged weight
        members["forward"] = _adapted_linear
    return type(f"Lora{original.__name__}", (original,), members)


def _adapted_linear(layer: Any, input: Tensor) -> Tensor:
    lora_b = expanded(layer.weight_lora_b, layer.lora_parts)
    return low_rank_linear(input, layer.weight_base, layer.bias, layer.weight_lora_a * layer.lora_scale, lora_b)


@functools.cache
def _with_rows_class(original: Any, name: str) -> Any:
    def merged(layer: Any) -> Tensor:
        return with_rows(getattr(layer, name + BASE), getattr(layer, name + ROWS), layer.trained_rows.start)

    members: dict[str, Any] = {name: property(merged)}
    if original.forward is nn.Embedding.forward:
        members["forward"] = _embedding_with_rows
    return type(original.__name__, (original,), members)


def _embedding_with_rows(layer: Any, input: Tensor) -> Tensor:
    index = input - layer.trained_rows.start
    nearest = index.clamp(0, len(layer.weight_rows) - 1)
    update = F.embedding(nearest, layer.weight_rows) * (index == nearest).unsqueeze(-1)
    return F.embedding(input, layer.weight_base) + update
