"""A linear layer with CPU kernels for training, for training with LoRA, and for the few rows of a generation step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.matmul import IS_OWN, is_own, layer_gradients, product

FEW_ROWS = 24 if IS_OWN else 8  # lmkit's product first packs the weight, which takes more rows to repay


class _NativeLinear(native.Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)  # a frozen layer keeps no input
        out = x.new_empty(x.size(0), weight.size(0))
        native.call("matmul", x, False, weight, True, bias, out, None, False)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (needs_x, needs_weight, needs_bias), grad = ctx.needs_input_grad, grad.contiguous()
        grad_x = product(grad, weight) if needs_x else None
        if not needs_weight:
            return grad_x, None, grad.sum(0) if needs_bias else None
        grad_weight, grad_bias = weight.new_empty(weight.shape), grad.new_empty(grad.size(1)) if needs_bias else None
        layer_gradients(grad, x, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed by the fastest kernel for the device and the number of rows."""
    if x.ndim != 2 or not native.applies(x):
        return F.linear(x, weight, bias)
    if x.size(0) > FEW_ROWS or not torch.is_inference_mode_enabled():
        return _NativeLinear.run(x, weight, bias) if is_own(x, weight) else F.linear(x, weight, bias)
    out = x.new_empty(x.size(0), weight.size(0))
    native.call("linear", x, weight, bias, out)
    return out


def plain_low_rank_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """The reference implementation of `low_rank_linear`."""
    if x.ndim != 2:
        return F.linear(x, weight, bias) + F.linear(F.linear(x, lora_a), lora_b)
    return torch.addmm(linear(x, weight, bias), F.linear(x, lora_a), lora_b.T)


class _NativeLowRankLinear(native.Kernel):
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
    if x.ndim == 2 and len(x) > FEW_ROWS and native.applies(x):
        return _NativeLowRankLinear.run(x, weight, bias, lora_a, lora_b)
    return plain_low_rank_linear(x, weight, bias, lora_a, lora_b)


class Linear(nn.Linear):
    """An `nn.Linear` that uses lmkit's CPU kernels where they are faster than torch's."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
