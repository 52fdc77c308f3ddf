"""The matrix product: torch's, or lmkit's on the CPUs where that is faster."""

import os
from pathlib import Path

import torch
from torch import Tensor

from lmkit.errors import UserError
from lmkit.kernels import native
from lmkit.kernels.hardware import has_float32_products


def _prefers_own() -> bool:
    """Return whether to use lmkit's matrix product: on AMD CPUs, since torch's MKL keeps its best code for Intel.

    The choice is not made by timing, so a resumed run makes the same one.
    """
    chosen, cpu = os.environ.get("LMKIT_MATMUL"), Path("/proc/cpuinfo")
    if chosen not in (None, "", "lmkit", "torch"):
        raise UserError(f"LMKIT_MATMUL is {chosen!r}. It takes lmkit or torch.")
    if chosen or not cpu.exists():
        return chosen == "lmkit"
    with cpu.open() as stream:
        return "AuthenticAMD" in stream.read(200) and torch.backends.mkl.is_available() and "avx2" in native.choices()


IS_OWN = _prefers_own()


def is_own(a: Tensor, b: Tensor) -> bool:
    """Return whether lmkit's kernel, and not torch's, multiplies these two matrices."""
    return IS_OWN and native.applies(a) and b.dtype == a.dtype and a.numel() > 0 and b.numel() > 0


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None, add: bool = False) -> Tensor:
    """Return `a @ b + bias`, or with `add`, `out += a @ b`. It has no gradient.

    Without a bias, `out` may be in float32 while `a` and `b` are in half precision.
    """
    out = a.new_empty(a.size(0), b.size(1)) if out is None else out
    if is_own(a, b):
        native.call("matmul", *_as_stored(a), *_as_stored(b), bias, out, None, add)
    elif out.dtype != a.dtype:
        _float32_product(a, b, out, add)
    elif add or bias is not None:
        torch.addmm(out if bias is None else bias, a, b, out=out)
    else:
        torch.mm(a, b, out=out)
    return out


def layer_gradients(grad: Tensor, x: Tensor, grad_weight: Tensor, grad_bias: Tensor | None, add: bool = False) -> None:
    """Write, or with `add` add, a linear layer's gradients: `grad.T @ x` for its weight and `grad.sum(0)` for its bias.

    `x` is the layer's input, and `grad` the gradient of its output. lmkit's kernel computes both in one pass.
    """
    if is_own(grad, x):
        native.call("matmul", grad, True, x, False, None, grad_weight, grad_bias, add)
        return
    product(grad.T, x, out=grad_weight, add=add)
    if grad_bias is not None:
        product(grad.new_ones(1, len(grad)), grad, out=grad_bias[None], add=add)


def _float32_product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """Write or add a product of half-precision matrices into `out`, without rounding it where the device allows."""
    if not has_float32_products(a.device, a.dtype):
        if add:
            out.add_(a @ b)
        else:
            out.copy_(a @ b)
    elif not add:
        torch.mm(a, b, out_dtype=torch.float32, out=out)
    elif len(out) == 1:  # torch's CUDA code would take a single row for a bias, and go another way with it
        out.add_(torch.mm(a, b, out_dtype=torch.float32))
    else:
        torch.addmm(out, a, b, out_dtype=torch.float32, out=out)


def _as_stored(x: Tensor) -> tuple[Tensor, bool]:
    """Return the matrix in the order in which it lies in memory, and whether that is its transpose."""
    is_transposed = not x.is_contiguous() and x.stride(0) == 1
    return x.T if is_transposed else x, is_transposed
