"""The optimizer's step, queued on a GPU before the host knows whether the gradient is finite.

Fused AdamW divides the gradient by a tensor as it reads it, and does nothing if another tensor says so. The device
computes both, so normalising and clipping need no pass of their own, and the GPU works while the ranks report.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmkit.distributed.replicas import Replica
from lmkit.metrics import Sums


class Decision(NamedTuple):
    """Scalars on the device, which are the same on every rank."""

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
    """Decide on the device what `Updater.update` otherwise decides on the host.

    `counts` are the terms' counts over all ranks. They are empty for a single term.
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
    """A step of fused AdamW that the device makes or skips, as `decision` says."""

    def __init__(self, optimizer: Any, decision: Decision) -> None:
        self._groups = optimizer.param_groups
        self._before = [dict(group) for group in self._groups]
        optimizer.grad_scale, optimizer.found_inf = decision.divisor, decision.skip
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def take_back(self) -> None:
        """Undo what the host has done for a step that the device skipped: fairseq's Adam counts its steps there."""
        for group, before in zip(self._groups, self._before, strict=True):
            group.clear()
            group.update(before)
