"""Rotary positions. As in Hugging Face's models, dimension d of a head pairs with d + dim / 2."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.compiling import fusable


def rotary_angles(positions: Tensor, dim: int, theta: float, scaling: Mapping[str, float] | None = None) -> Tensor:
    """Return the cosines and then the sines of rotary position embeddings, [len(positions), dim], with base `theta`.

    `scaling` divides the frequencies by its `factor`: all of them, or as in Llama 3 only the low ones.
    """
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, device=positions.device).float() / dim)
    if scaling:
        kept = torch.zeros_like(frequencies)
        if "low_freq_factor" in scaling:
            turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, kept)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@fusable
def plain_rotate(x: Tensor, angles: Tensor, heads: int) -> Tensor:
    """The reference implementation of `rotate`."""
    dim = angles.size(1)
    cos, sin = angles[:, None, :].chunk(2, dim=-1)
    first, second = x[:, : heads * dim].unflatten(1, (heads, dim)).chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return torch.cat([turned.flatten(1).to(x.dtype), x[:, heads * dim :]], dim=1)


class _NativeRotate(native.Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, heads: int) -> Tensor:
        ctx.angles, ctx.heads = angles, heads
        out = x.new_empty(x.shape)
        native.call("rotate", x, out, angles, heads, 1.0)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_x = grad.new_empty(grad.shape)
        native.call("rotate", grad, grad_x, ctx.angles, ctx.heads, -1.0)
        return grad_x, None, None


def rotate(x: Tensor, angles: Tensor, heads: int) -> Tensor:
    """Apply rotary position embeddings to the queries and keys in `x`, [tokens, width], a fused QKV projection.

    `heads` is the number of query and key heads together, which come first. `angles` is from `rotary_angles`.
    """
    return _NativeRotate.run(x, angles, heads) if native.applies(x) else plain_rotate(x, angles, heads)
