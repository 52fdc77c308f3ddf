"""The cross-entropy of a chunk of logits, together with its gradient, in as few passes over the logits as possible."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels import native
from lmkit.kernels.accuracy import count_correct, count_leading
from lmkit.kernels.compiling import fusable, is_compiler_on

# The gradient lies between -1 and 1. This is the largest power of two by which float16 can scale it.
_FLOAT16_SCALE = 2.0**15


class CrossEntropy(NamedTuple):
    """The result of `cross_entropy`: a loss for each row of [rows, vocabulary] logits, and optionally its gradient.

    The gradient with respect to the logits is `gradient * factors / gradient_scale(dtype)`.
    """

    losses: Tensor  # [rows], in float32
    gradient: Tensor | None = None  # [rows, vocabulary], in the dtype of the logits
    factors: Tensor | None = None  # [rows, 1], in float32; None stands for ones


def gradient_scale(dtype: torch.dtype) -> float:
    """Return the factor that keeps small probabilities from becoming zero in a gradient of this dtype."""
    return _FLOAT16_SCALE if dtype == torch.float16 else 1.0


def cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> CrossEntropy:
    """Compute each row's loss and, if `with_gradient`, its gradient. This may overwrite `logits`.

    Within `counting_correct`, it also counts the rows in which the target has the highest logit.
    """
    if native.applies(logits):
        losses, leads = logits.new_empty(len(logits)), logits.new_empty(len(logits))
        native.call("cross_entropy", logits, targets.contiguous().numpy(), losses, leads, with_gradient)
        count_leading(leads)
        return CrossEntropy(losses, logits if with_gradient else None)
    count_correct(logits, targets)
    if is_compiler_on():
        return CrossEntropy(*_compiled_cross_entropy(logits, targets, with_gradient))
    return _eager_cross_entropy(logits, targets, with_gradient)


@fusable
def _compiled_cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Compute `cross_entropy` with no scatter and no in-place change, so that a compiler stores only the gradient."""
    log_probs = logits.log_softmax(1, torch.float32)
    losses = -log_probs.gather(1, targets[:, None])[:, 0]
    if not with_gradient:
        return losses, None
    is_target = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
    gradient = (log_probs.exp() - is_target.float()) * gradient_scale(logits.dtype)
    return losses, gradient.to(logits.dtype)


def _eager_cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> CrossEntropy:
    """Compute `cross_entropy` from a maximum and a softmax, with no float32 copy of bfloat16 logits.

    bfloat16 cannot tell a probability of 0.999 from 1, so the softmax leaves out the target. With `odds` the log-odds
    against the target, the loss is `softplus(odds)`, and its gradient is `sigmoid(odds) * (softmax - one_hot)`.
    """
    places = targets[:, None]
    target_logits = logits.gather(1, places).float()
    logits.scatter_(1, places, torch.finfo(logits.dtype).min)
    # Small probabilities underflow in float16. Naming the dtype also keeps autocast from choosing float32.
    others = logits.softmax(1, torch.float32 if logits.dtype == torch.float16 else logits.dtype)
    # Any logit less the log of its probability is the log-sum-exp, and the largest probability cannot underflow.
    best_logits, best = logits.max(1, keepdim=True)
    odds = best_logits.float() - others.gather(1, best).float().log() - target_logits
    losses = F.softplus(odds[:, 0])
    if not with_gradient:
        return CrossEntropy(losses)
    others.scatter_(1, places, -1.0)
    if logits.dtype == torch.float16:
        return CrossEntropy(losses, torch.mul(others, odds.sigmoid() * _FLOAT16_SCALE, out=logits))
    return CrossEntropy(losses, others, odds.sigmoid())
