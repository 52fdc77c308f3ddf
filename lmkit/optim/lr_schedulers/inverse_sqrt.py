"""`--lr-scheduler inverse_sqrt`: a linear warm-up, then inverse square root decay."""

import math
from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule, ramp
from lmkit.registry import register_lr_scheduler


@dataclass
class InverseSqrtConfig:
    """The options of `--lr-scheduler inverse_sqrt`."""

    warmup_updates: int = option(4000, "warm up: raise the learning rate linearly over the first N updates", min=1)
    warmup_init_lr: float = option(0.0, "the learning rate at the start of the warm-up")


@register_lr_scheduler("inverse_sqrt", dataclass=InverseSqrtConfig)
class InverseSqrt(Schedule):
    """Warms up linearly, then lowers the learning rate with the inverse square root of the update number."""

    cfg: InverseSqrtConfig

    def rate(self, updates: int, epoch: int) -> float:
        warmup = self.cfg.warmup_updates
        if updates < warmup:
            return ramp(max(self.cfg.warmup_init_lr, 0), self.peak, updates, warmup)  # fairseq's -1 is "unset"
        return self.peak * math.sqrt(warmup / updates)
