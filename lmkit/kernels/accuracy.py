"""Counting the targets that have the highest logit, while a loss has the logits at hand."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor

from lmkit.metrics import Mean

_counts: contextvars.ContextVar[list[Mean] | None] = contextvars.ContextVar("correct_targets", default=None)


@contextlib.contextmanager
def counting_correct() -> Iterator[list[Mean]]:
    """Yield a list that receives the numbers of correct and of all targets, for each chunk of logits in the block."""
    counts: list[Mean] = []
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)


def count_correct(logits: Tensor, targets: Tensor) -> None:
    """Within `counting_correct`, count the rows of `logits` in which the target is higher than every other token.

    `logits`, [rows, vocabulary], are changed and then restored, so call this before autograd saves them.
    """
    if _counts.get() is None:
        return
    # On a CPU, `amax` is vectorised and `argmax` is not. Hiding the target makes a tie count as a mistake.
    logits, places = logits.detach(), targets[:, None]
    target_logits = logits.gather(1, places)
    best_others = logits.scatter_(1, places, -torch.inf).amax(1, keepdim=True)
    logits.scatter_(1, places, target_logits)
    count_leading(target_logits - best_others)


def count_leading(leads: Tensor) -> None:
    """Within `counting_correct`, count the positive `leads`: each is a target's logit minus the highest other one."""
    if (counts := _counts.get()) is not None:
        counts.append(Mean((leads > 0).sum(), len(leads)))
