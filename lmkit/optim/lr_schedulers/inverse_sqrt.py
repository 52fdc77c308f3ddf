"""`--lr-scheduler inverse_sqrt`: a linear warm-up, then inverse square root decay."""

import math
from dataclasses import dataclass

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.optim.lr_schedulers.base import Schedule, ramp, warmup_length, warmup_ratio_option
from lmkit.registry import register_lr_scheduler


@dataclass
class InverseSqrtConfig:
    """The options of `--lr-scheduler inverse_sqrt`."""

    warmup_updates: int = option(4000, "warm up: raise the learning rate linearly over the first N updates", min=0)
    warmup_init_lr: float = option(0.0, "the learning rate at the start of the warm-up")
    warmup_ratio: float | None = warmup_ratio_option()
    timescale: int | None = option(
        None, "after the warm-up, halve the learning rate in 3N updates (default: the warm-up's updates)", min=1
    )


@register_lr_scheduler("inverse_sqrt", dataclass=InverseSqrtConfig)
class InverseSqrt(Schedule):
    """Warms up linearly, then lowers the learning rate with the inverse square root of the update number."""

    cfg: InverseSqrtConfig

    def rate(self, updates: int, epoch: int) -> float:
        warmup = warmup_length(self.cfg.warmup_updates, self.cfg.warmup_ratio, self.total)
        timescale = self.cfg.timescale or warmup
        if not timescale:
            raise UserError("inverse_sqrt needs --warmup-updates of at least 1, or --timescale. Give one.")
        if updates < warmup:
            return ramp(max(self.cfg.warmup_init_lr, 0), self.peak, updates, warmup)  # fairseq's -1 is "unset"
        return self.peak * math.sqrt(timescale / (updates - warmup + timescale))
