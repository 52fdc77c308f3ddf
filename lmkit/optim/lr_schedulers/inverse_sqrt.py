"""A linear warm-up, then a fall with the inverse square root of the update."""

import math
from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule, ramp
from lmkit.registry import register_lr_scheduler


@dataclass
class InverseSqrtConfig:
    warmup_updates: int = option(4000, "raise the rate linearly over N updates", min=1)
    warmup_init_lr: float = option(0.0, "the rate of the first update")


@register_lr_scheduler("inverse_sqrt", dataclass=InverseSqrtConfig)
class InverseSqrt(Schedule):
    cfg: InverseSqrtConfig

    def rate(self, updates: int, epoch: int) -> float:
        warmup = self.cfg.warmup_updates
        if updates < warmup:
            return ramp(max(self.cfg.warmup_init_lr, 0), self.peak, updates, warmup)  # fairseq's -1 is "unset"
        return self.peak * math.sqrt(warmup / updates)
