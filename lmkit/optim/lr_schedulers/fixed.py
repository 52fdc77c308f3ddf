"""`--lr-scheduler fixed`: a constant learning rate, or one for each epoch."""

from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule, ramp, warmup_length, warmup_ratio_option
from lmkit.registry import register_lr_scheduler


@dataclass
class FixedConfig:
    """The options of `--lr-scheduler fixed`."""

    warmup_updates: int = option(0, "warm up: raise the learning rate linearly over the first N updates", min=0)
    force_anneal: int | None = option(
        None, "from epoch N on, multiply the learning rate by --lr-shrink in every epoch", min=1
    )
    lr_shrink: float = option(
        0.1, "with --force-anneal, the factor by which the learning rate shrinks in every epoch", min=0
    )
    warmup_ratio: float | None = warmup_ratio_option()
    warmup_init_lr: float | None = option(
        None, "the learning rate of the warm-up's first update (default: --lr divided by the warm-up's updates)", min=0
    )


@register_lr_scheduler("fixed", dataclass=FixedConfig)
class Fixed(Schedule):
    """Keeps the learning rate constant, or takes one for each epoch, after an optional warm-up."""

    cfg: FixedConfig
    per_epoch = True

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        rate = self.rates[min(epoch, len(self.rates)) - 1]
        if cfg.force_anneal and epoch >= cfg.force_anneal:
            rate = self.rates[-1] * cfg.lr_shrink ** (epoch + 1 - cfg.force_anneal)
        warmup = warmup_length(cfg.warmup_updates, cfg.warmup_ratio, self.total)
        if cfg.warmup_init_lr is not None:
            return ramp(cfg.warmup_init_lr, rate, updates, warmup) if updates < warmup else rate
        return rate * min((updates + 1) / max(warmup, 1), 1)
