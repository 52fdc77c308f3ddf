"""Dropout whose mask is a hash of (row key, site, column): it is never stored, and no batching changes it."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native

_LOW_BITS = 0xFFFFFFFF


class DropoutState(NamedTuple):
    """One use of dropout."""

    p: float
    keys: np.ndarray  # [rows] uint32, from (seed, update, sample, position)
    site: int  # tells apart the dropouts of one forward pass

    @property
    def threshold(self) -> int:
        return min(int(self.p * 2**32), _LOW_BITS)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def for_kernel(self) -> tuple[np.ndarray, int, int, float]:
        return self.keys, self.site, self.threshold, self.scale


def _subkey(key: Tensor, counter: Tensor | int) -> Tensor:
    x = (key + counter * 0x9E3779B9) & _LOW_BITS
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW_BITS
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW_BITS
    return x ^ (x >> 16)


def keep_mask(noise: DropoutState, *shape: int) -> Tensor:
    """Which elements of a [rows, *shape] tensor are kept."""
    key = _subkey(torch.from_numpy(noise.keys.astype(np.int64)), noise.site)
    for size in shape:
        key = _subkey(key.unsqueeze(-1), torch.arange(size))
    return key >= noise.threshold


def plain_dropout_add(x: Tensor, residual: Tensor | None, noise: DropoutState) -> Tensor:
    x = x * keep_mask(noise, x.size(1)) * noise.scale
    return x if residual is None else x + residual


class _NativeDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, noise: DropoutState) -> Tensor:
        ctx.noise = noise
        out = x.new_empty(x.shape)
        native.call("dropout_add", x, residual, out, noise.for_kernel())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_x = grad.new_empty(grad.shape)
        native.call("dropout_add", grad, None, grad_x, ctx.noise.for_kernel())
        return grad_x, grad if ctx.needs_input_grad[1] else None, None


def dropout_add(x: Tensor, residual: Tensor | None, noise: DropoutState | None) -> Tensor:
    """`dropout(x) + residual` for [rows, width]. Either step is left out if its argument is None."""
    if noise is not None:
        if native.applies(x):
            return _NativeDropoutAdd.apply(x, residual, noise)
        if x.is_cpu and not torch.compiler.is_compiling():
            return plain_dropout_add(x, residual, noise)
        x = F.dropout(x, noise.p)  # an accelerator's own generator, seeded for each batch, is far faster
    return x if residual is None else x + residual
