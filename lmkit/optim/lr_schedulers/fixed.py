"""A constant rate, or one for each epoch, after an optional warm-up."""

from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule
from lmkit.registry import register_lr_scheduler


@dataclass
class FixedConfig:
    warmup_updates: int = option(0, "raise the rate linearly over N updates", min=0)
    force_anneal: int | None = option(None, "shrink the rate in each epoch from epoch N on", min=1)
    lr_shrink: float = option(0.1, "the factor of that shrinking", min=0)


@register_lr_scheduler("fixed", dataclass=FixedConfig)
class Fixed(Schedule):
    cfg: FixedConfig
    per_epoch = True

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        rate = self.rates[min(epoch, len(self.rates)) - 1]
        if cfg.force_anneal and epoch >= cfg.force_anneal:
            rate = self.rates[-1] * cfg.lr_shrink ** (epoch + 1 - cfg.force_anneal)
        return rate * min((updates + 1) / max(cfg.warmup_updates, 1), 1)
