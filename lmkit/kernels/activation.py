"""The feed-forward activation, plain or gated."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels._native import ACTIVATIONS

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "relu_squared", "tanh", "linear"]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "relu_squared": lambda x: F.relu(x).square(),
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


def plain_activate(x: Tensor, name: Activation, gated: bool = False) -> Tensor:
    """The reference implementation of `activate`."""
    if not gated:
        return _FUNCTIONS[name](x)
    gate, value = x.chunk(2, dim=-1)
    return _FUNCTIONS[name](gate) * value


class _NativeActivate(native.Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: Activation, gated: bool) -> Tensor:
        ctx.options = (name, gated)
        out = x.new_empty(x.size(0), x.size(1) // 2 if gated else x.size(1))
        native.call("activate", x, None, out, name, gated)
        # ReLU has the same slope at its output as at its input, and the next layer keeps that output anyway.
        ctx.save_for_backward(out if name == "relu" and not gated else x)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        grad_x = x.new_empty(x.shape)
        native.call("activate", x, grad, grad_x, *ctx.options)
        return grad_x, None, None


def activate(x: Tensor, name: Activation, gated: bool = False) -> Tensor:
    """Return the activation `f(x)`, or if `gated`, `f(first half) * second half` of the last dimension."""
    is_compiled = name in ACTIVATIONS and x.ndim == 2 and native.applies(x)
    return _NativeActivate.run(x, name, gated) if is_compiled else plain_activate(x, name, gated)
