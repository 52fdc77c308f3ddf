"""The output projection and its summed cross-entropy, a chunk of rows at a time: the logits never all exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lmkit.kernels import native

_CPU_ROWS = 512  # enough to repay each pass over the weight and its gradient
_ACCELERATOR_LOGITS = 1 << 28  # elements of a chunk


def plain_vocabulary_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum")


def recomputed_vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rows: int
) -> Tensor:
    """For any device and precision: each chunk is computed again in the backward pass, under the loss scale."""
    if len(targets) <= rows:
        return plain_vocabulary_loss(hidden, weight, bias, targets)
    losses = [
        checkpoint(plain_vocabulary_loss, part, weight, bias, wanted, use_reentrant=False)
        for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return torch.stack(losses).sum()


class _NativeVocabularyLoss(torch.autograd.Function):
    """Takes the gradients while a chunk's logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, training: bool
    ) -> Tensor:
        grads = [
            x.new_empty(x.shape) if x is not None and training and needed else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        grad_hidden, grad_weight, grad_bias = grads
        rows = -(-len(targets) // -(-len(targets) // _CPU_ROWS))  # equal chunks, so that none is tiny
        buffer, losses = hidden.new_empty(rows, len(weight)), hidden.new_empty(len(targets))
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            part = hidden[chunk]
            logits = buffer[: len(part)]
            if bias is None:
                torch.mm(part, weight.T, out=logits)
            else:
                torch.addmm(bias, part, weight.T, out=logits)
            native.call("cross_entropy", logits, targets[chunk], losses[chunk], training)
            so_far = 1 if start else 0  # 0 overwrites the empty tensors
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                grad_weight.addmm_(logits.T, part, beta=so_far)
            if grad_bias is not None:
                grad_bias.addmv_(logits.T, part.new_ones(len(part)), beta=so_far)
        ctx.save_for_backward(*grads)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None, None


def vocabulary_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The sum over [rows, width] of `-log softmax(hidden @ weight.T + bias)[target]`, in nats."""
    if native.applies(hidden) and len(targets):
        return _NativeVocabularyLoss.apply(hidden, weight, bias, targets, torch.is_grad_enabled())
    rows = _CPU_ROWS if hidden.is_cpu else max(_ACCELERATOR_LOGITS // len(weight), 1)
    return recomputed_vocabulary_loss(hidden, weight, bias, targets, rows)
