"""A fused CPU kernel for RMSNorm, which torch computes as a chain of small operations. Its LayerNorm is fused."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels._native import ROWS_OF_A_GAIN_GRADIENT


class _NativeRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.epsilon, out = epsilon, x.new_empty(x.shape)
        native.call("rms_norm", x, gain, None, out, None, epsilon)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain = ctx.saved_tensors
        grad_x, parts = x.new_empty(x.shape), x.new_empty(math.ceil(len(x) / ROWS_OF_A_GAIN_GRADIENT), len(gain))
        native.call("rms_norm", x, gain, grad, grad_x, parts, ctx.epsilon)
        return grad_x, parts.sum(0) if ctx.needs_input_grad[1] else None, None


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Divide the last dimension of `x` by its root mean square, and multiply it by `gain`."""
    if x.ndim == 2 and native.applies(x):
        return _NativeRmsNorm.apply(x, gain, epsilon)
    return F.rms_norm(x, gain.shape, gain, epsilon)
