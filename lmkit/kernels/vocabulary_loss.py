"""The output projection and its summed cross-entropy, a chunk of rows at a time: the logits never all exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lmkit.kernels import native
from lmkit.kernels.compiling import fusable
from lmkit.kernels.matmul import product

_CPU_ROWS = 512  # enough to repay each pass over the weight and its gradient
_ACCELERATOR_LOGITS = 1 << 28  # elements of a chunk
_ALIGNED = 64  # tensor cores are several times slower on a vocabulary such as 50,257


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


@fusable
def _cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    """Each row's loss. `with_gradient`, the logits are overwritten by that."""
    if native.applies(logits):
        native.call("cross_entropy", logits, targets, losses := logits.new_empty(len(logits)), with_gradient)
        return losses
    log_probs = logits.log_softmax(1, torch.float32)
    wanted = log_probs.gather(1, targets[:, None])
    if with_gradient:
        logits.copy_(log_probs.exp_()).scatter_(1, targets[:, None], wanted.expm1().to(logits.dtype))
    return -wanted[:, 0]


class _OnePassLoss(torch.autograd.Function):
    """Takes the gradients while a chunk's logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rows: int, training: bool
    ) -> Tensor:
        grads = [
            x.new_empty(x.shape, dtype=torch.float32) if x is not None and training and needed else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        grad_hidden, grad_weight, grad_bias = grads
        rows = -(-len(targets) // -(-len(targets) // rows))  # equal chunks, so that none is tiny
        buffer, losses = hidden.new_empty(rows, len(weight)), []
        for start in range(0, len(targets), rows):
            chunk = slice(start, start + rows)
            part = hidden[chunk]
            logits = product(part, weight.T, bias, out=buffer[: len(part)])
            losses.append(_cross_entropy(logits, targets[chunk], training))
            if grad_hidden is not None:
                product(logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                product(logits.T, part, out=grad_weight, add=start > 0)
            if grad_bias is not None:
                product(part.new_ones(1, len(part)), logits, out=grad_bias[None], add=start > 0)
        ctx.save_for_backward(*grads)
        return torch.cat(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_one = grad.is_cpu and grad == 1
        return *(saved if saved is None or is_one else saved * grad for saved in ctx.saved_tensors), None, None, None


def one_pass_vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rows: int, dtype: torch.dtype
) -> Tensor:
    """In float32 or bfloat16. In float16 the gradients would be taken before the loss scale could save them."""
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if dtype != torch.float32 and (spare := -len(weight) % _ALIGNED):
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, spare), value=-torch.inf)
        weight = F.pad(weight, (0, 0, 0, spare))
    return _OnePassLoss.apply(hidden, weight, bias, targets, rows, torch.is_grad_enabled())


def vocabulary_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The sum over [rows, width] of `-log softmax(hidden @ weight.T + bias)[target]`, in nats."""
    rows, kind = _CPU_ROWS if hidden.is_cpu else max(_ACCELERATOR_LOGITS // len(weight), 1), hidden.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
    is_plain = dtype != torch.bfloat16 and (dtype != torch.float32 or (hidden.is_cpu and not native.is_on()))
    if is_plain or not len(targets):
        return recomputed_vocabulary_loss(hidden, weight, bias, targets, rows)
    return one_pass_vocabulary_loss(hidden, weight, bias, targets, rows, dtype)
