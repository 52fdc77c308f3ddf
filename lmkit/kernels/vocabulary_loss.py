"""The output projection and its summed cross-entropy, in chunks of rows, so that few logits exist at once."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lmkit.kernels import native
from lmkit.kernels.accuracy import count_correct
from lmkit.kernels.cross_entropy import cross_entropy, gradient_scale
from lmkit.kernels.hardware import HALF_PRECISIONS, has_float32_products
from lmkit.kernels.matmul import layer_gradients, product

_CPU_ROWS = 512  # enough to repay each pass over the weight and its gradient
_ACCELERATOR_LOGITS = 1 << 28  # elements of a chunk
_ALIGNED = 64  # tensor cores are several times slower on a vocabulary such as 50,257


def plain_vocabulary_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The reference implementation of `vocabulary_loss`."""
    logits = F.linear(hidden, weight, bias)
    count_correct(logits, targets)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum")


def recomputed_vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rows: int
) -> Tensor:
    """Return the summed cross-entropy of `hidden @ weight.T + bias`, computed for `rows` tokens at a time.

    The backward pass recomputes each chunk's logits. It works on any device and in any precision.
    """
    if len(targets) <= rows:
        return plain_vocabulary_loss(hidden, weight, bias, targets)
    losses = [
        checkpoint(plain_vocabulary_loss, part, weight, bias, wanted, use_reentrant=False)
        for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return torch.stack(losses).sum()


def _aligned(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Pad the vocabulary to a multiple of 64, with symbols whose probability is zero."""
    spare = -len(weight) % _ALIGNED
    if not spare:
        return weight, bias
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return F.pad(weight, (0, 0, 0, spare)), F.pad(bias, (0, spare), value=-torch.inf)


class _OnePassLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a chunk's logits exist. The backward pass only scales them.

    The inputs are cast in here, so that their float32 gradients are not rounded to `dtype` on the way out.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rows: int,
        dtype: torch.dtype,
        training: bool,
        trained_rows: slice | None,
    ) -> Tensor:
        symbols, ctx.scale = len(weight), gradient_scale(dtype)
        ctx.frozen_rows = trained_rows and (trained_rows.start, symbols - trained_rows.stop)  # before and after
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        if dtype in HALF_PRECISIONS or not hidden.is_cpu:  # float32 gets to the tensor cores as TF32
            weight, bias = _aligned(weight, bias)
        trained = trained_rows or slice(None)
        grad_hidden, grad_weight, grad_bias = (
            x.new_empty(x.shape, dtype=torch.float32) if x is not None and training and needed else None
            for x, needed in zip((hidden, weight[trained], bias), ctx.needs_input_grad, strict=False)
        )
        chunks = math.ceil(len(targets) / rows)
        rows = math.ceil(len(targets) / chunks)  # equal chunks, so that none is tiny
        buffer, losses = hidden.new_empty(rows, len(weight)), []
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            part = hidden[chunk]
            logits = product(part, weight.T, bias, out=buffer[: len(part)])
            row_losses, gradient, factors = cross_entropy(logits, targets[chunk], training)
            losses.append(row_losses)
            if gradient is None:
                continue
            # The rows' factors go into the narrow matrices, which spares a pass over the wide one.
            if grad_hidden is not None:
                product(gradient, weight, out=grad_hidden[chunk])
                if factors is not None:
                    grad_hidden[chunk].mul_(factors)
            if grad_weight is not None and factors is None and trained_rows is None:
                layer_gradients(gradient, part, grad_weight, grad_bias, add=start > 0)
                del gradient
                continue
            if grad_weight is not None:
                scaled = part if factors is None else torch.mul(part, factors, out=torch.empty_like(part))
                product(gradient[:, trained].T, scaled, out=grad_weight, add=start > 0)
            if grad_bias is not None:
                row = part.new_ones(1, len(part)) if factors is None else factors.view(1, -1).to(dtype)
                product(row, gradient, out=grad_bias[None], add=start > 0)
            del gradient  # or it would live beside that of the next chunk
        if len(weight) > symbols:  # only then, since autograd would copy a view to add a tied embedding's gradient
            grad_weight, grad_bias = (None if x is None else x[:symbols] for x in (grad_weight, grad_bias))
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return torch.cat(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.scale != 1:
            grad = grad / ctx.scale
        is_one = grad.is_cpu and grad == 1
        grads = [saved if saved is None or is_one else saved * grad for saved in ctx.saved_tensors]
        if ctx.frozen_rows and grads[1] is not None:
            grads[1] = F.pad(grads[1], (0, 0, *ctx.frozen_rows))
        return *grads, None, None, None, None, None


def one_pass_vocabulary_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rows: int,
    dtype: torch.dtype,
    trained_rows: slice | None = None,
) -> Tensor:
    """Return the summed cross-entropy of `hidden @ weight.T + bias`, computing its gradients in the forward pass.

    The logits are computed only once, in `dtype`, for `rows` tokens at a time.

    float16 needs a device with `has_float32_products`: the gradients are taken before the loss scale is known, under a
    fixed scale at which their sums would overflow float16.
    """
    return _OnePassLoss.apply(hidden, weight, bias, targets, rows, dtype, torch.is_grad_enabled(), trained_rows)


def vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, trained_rows: slice | None = None
) -> Tensor:
    """Return the sum of `-log softmax(hidden @ weight.T + bias)[target]` over the rows of `hidden`, in nats.

    If `trained_rows` is given, the gradient of the other rows of `weight` is not needed, and may come back as zeros.
    """
    rows = _CPU_ROWS if hidden.is_cpu else max(_ACCELERATOR_LOGITS // len(weight), 1)
    kind = hidden.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
    if len(targets) and _suits_one_pass(hidden.device, dtype):
        return one_pass_vocabulary_loss(hidden, weight, bias, targets, rows, dtype, trained_rows)
    if dtype == torch.float16:
        weight, bias = _aligned(weight, bias)
    return recomputed_vocabulary_loss(hidden, weight, bias, targets, rows)


def _suits_one_pass(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return has_float32_products(device, dtype)
    if dtype == torch.float32:
        return device.type != "cpu" or native.is_on()
    return dtype == torch.bfloat16
