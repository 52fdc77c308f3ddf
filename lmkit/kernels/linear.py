"""A linear layer with CPU kernels for training, for training with LoRA, and for the few rows of a generation step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.matmul import IS_OWN, is_own, product

_FEW_ROWS = 24 if IS_OWN else 8  # lmkit's product first packs the weight, which takes more rows to repay


class _NativeLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # a frozen layer keeps no input
        return product(x, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed, grad = ctx.needs_input_grad, grad.contiguous()
        return (
            product(grad, weight) if needed[0] else None,
            product(grad.T, x) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed by the fastest kernel for the device and the number of rows."""
    if x.ndim != 2 or not native.applies(x):
        return F.linear(x, weight, bias)
    if len(x) > _FEW_ROWS or not torch.is_inference_mode_enabled():
        return _NativeLinear.apply(x, weight, bias) if is_own(x, weight) else F.linear(x, weight, bias)
    out = x.new_empty(x.size(0), weight.size(0))
    native.call("linear", x, weight, bias, out)
    return out


def plain_low_rank_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """The reference implementation of `low_rank_linear`."""
    if x.ndim != 2:
        return F.linear(x, weight, bias) + F.linear(F.linear(x, lora_a), lora_b)
    return torch.addmm(linear(x, weight, bias), F.linear(x, lora_a), lora_b.T)


class _NativeLowRankLinear(torch.autograd.Function):
    """Adds the thin products into the results of the wide ones, which spares a tensor and a pass in each direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        thin = product(x, lora_a.T)  # [rows, rank]
        ctx.save_for_backward(x, weight, lora_a, lora_b, thin)
        return product(thin, lora_b.T, out=product(x, weight.T, bias), add=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, lora_a, lora_b, thin = ctx.saved_tensors
        needed, grad = ctx.needs_input_grad, grad.contiguous()
        grad_thin = product(grad, lora_b)
        return (
            product(grad_thin, lora_a, out=product(grad, weight), add=True) if needed[0] else None,
            product(grad.T, x) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            product(grad_thin.T, x) if needed[3] else None,
            product(thin.T, grad).T if needed[4] else None,
        )


def low_rank_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """Return `F.linear(x, weight + lora_b @ lora_a, bias)`, without computing that sum or its gradient."""
    if x.ndim == 2 and len(x) > _FEW_ROWS and native.applies(x):
        return _NativeLowRankLinear.apply(x, weight, bias, lora_a, lora_b)
    return plain_low_rank_linear(x, weight, bias, lora_a, lora_b)


class Linear(nn.Linear):
    """An `nn.Linear` that uses lmkit's CPU kernels where they are faster than torch's."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
