"""The optimizer's step, queued on a GPU before the host knows whether the gradient is finite.

Fused AdamW takes two tensors: `grad_scale`, by which it divides the gradient, and `found_inf`, which makes it skip the
step. The GPU computes both. So normalising and clipping need no pass of their own, and the GPU keeps working while the
ranks exchange their metrics.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmkit.distributed.replicas import Replica
from lmkit.metrics import Sums


class Decision(NamedTuple):
    """How to scale the gradient and whether to skip the step, as device scalars that are equal on every rank."""

    norm: Tensor  # of the mean loss's gradient, before clipping
    divisor: Tensor  # normalises and clips the summed gradient
    skip: Tensor  # 1 if a rank ran out of memory, the update has no targets, or something is not finite


def decide(
    replica: Replica,
    losses: Sums,
    counts: Mapping[str, float],
    own_norm: Tensor,
    has_failed: bool,
    scale: float,
    clip_norm: float,
) -> Decision:
    """Compute how to scale an update's gradient and whether to skip the step, without the host waiting for the device.

    Args:
        replica: This rank's model, through which the ranks' sums are added up.
        losses: This rank's summed loss terms, with their counts.
        counts: Each loss term's count over all ranks. It is empty if there is a single term.
        own_norm: The norm of the summed gradient, or of this rank's shard of it.
        has_failed: Whether this rank has run out of memory.
        scale: The float16 loss scale, or 1.
        clip_norm: The norm to which the gradient is clipped, or 0 for no clipping.
    """
    sums = torch.zeros(4, dtype=torch.float64, device=replica.device.place)
    failures, loss, count, squared_norm = sums.unbind()
    failures += int(has_failed)
    if replica.counts_in_norm:
        squared_norm += own_norm.double().square()
    largest = max(counts, key=counts.__getitem__, default=None)
    for name, (total, own_count) in losses.unread().items():
        if not counts or counts.get(name):
            loss += _scalar(total)
        if not counts or name == largest:
            count += _scalar(own_count)
    replica.add_up(sums)

    divisor = count * (scale / replica.group.size)
    norm = squared_norm.sqrt() / divisor
    skip = (failures > 0) | (count == 0) | ~(norm + loss).isfinite()
    if clip_norm:
        divisor = torch.where(norm > clip_norm, divisor * (norm + 1e-6) / clip_norm, divisor)
    return Decision(norm, divisor.float(), skip.float())


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else float(value)


class QueuedStep:
    """Creating this queues a step of fused AdamW, which the device makes or skips as `decision` says."""

    def __init__(self, optimizer: Any, decision: Decision) -> None:
        self._groups = optimizer.param_groups
        self._before = [dict(group) for group in self._groups]
        optimizer.grad_scale, optimizer.found_inf = decision.divisor, decision.skip
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def take_back(self) -> None:
        """Restore the optimizer's parameter groups after a skipped step. fairseq's Adam counts steps in them."""
        for group, before in zip(self._groups, self._before, strict=True):
            group.clear()
            group.update(before)
