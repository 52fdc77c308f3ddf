"""A fused CPU kernel for RMSNorm, which torch computes as a chain of small operations. Its LayerNorm is fused."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels._native import ROWS_OF_A_GAIN_GRADIENT
from lmkit.kernels.compiling import fusable


class _NativeRmsNorm(native.Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, dim: int, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.options, out = (dim, epsilon), x.new_empty(x.shape)
        native.call("rms_norm", x, gain, None, out, None, dim, epsilon)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, gain = ctx.saved_tensors
        grad_x, parts = x.new_empty(x.shape), x.new_empty(math.ceil(len(x) / ROWS_OF_A_GAIN_GRADIENT), len(gain))
        native.call("rms_norm", x, gain, grad, grad_x, parts, *ctx.options)
        return grad_x, parts.sum(0) if ctx.needs_input_grad[1] else None, None, None


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Divide the last dimension of `x` by its root mean square, and multiply it by `gain`."""
    if x.ndim == 2 and gain.shape == x.shape[1:] and native.applies(x):
        return _NativeRmsNorm.run(x, gain, x.size(1), epsilon)
    return F.rms_norm(x, gain.shape, gain, epsilon)


def rms_norm_heads(qkv: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    """Apply an RMSNorm to each of the first heads of a joint projection, [tokens, width], and keep the other heads.

    `gains`, [heads, dim], has a row for each head that is normalised.
    """
    if native.applies(qkv):
        return _NativeRmsNorm.run(qkv, gains.flatten(), gains.size(1), epsilon)
    return plain_rms_norm_heads(qkv, gains, epsilon)


@fusable
def plain_rms_norm_heads(qkv: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    """The reference implementation of `rms_norm_heads`. It normalises in at least float32."""
    first, rest = qkv.split([gains.numel(), qkv.size(1) - gains.numel()], dim=1)
    by_head = first.unflatten(1, gains.shape).to(torch.promote_types(qkv.dtype, torch.float32))
    normed = F.rms_norm(by_head, gains.shape[1:], eps=epsilon) * gains
    return torch.cat([normed.flatten(1).to(qkv.dtype), rest], dim=1)
