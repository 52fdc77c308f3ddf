"""`--lr-scheduler cosine`: a linear warm-up, then cosine decay with optional warm restarts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.optim.lr_schedulers.base import Schedule, ramp, warmup_length, warmup_ratio_option
from lmkit.registry import register_lr_scheduler


@dataclass
class CosineConfig:
    """The options of `--lr-scheduler cosine`."""

    warmup_updates: int = option(0, "warm up: raise the learning rate linearly over the first N updates", min=0)
    warmup_init_lr: float = option(
        -1.0, "the learning rate at the start of the warm-up; a negative value means --min-lr"
    )
    min_lr: float = option(0.0, "the learning rate at the end of each cosine period", min=0)
    lr_period_updates: float = option(
        -1.0, "the number of updates in the first cosine period; below 1 means all updates after the warm-up"
    )
    t_mult: float = option(1.0, "make each cosine period this many times as long as the one before", min=1)
    lr_shrink: float = option(
        0.1, "multiply the learning rate by this factor at each restart of the cosine", min=0, max=1
    )
    warmup_ratio: float | None = warmup_ratio_option()
    lr_periods: float = option(
        1.0, "without --lr-period-updates, divide the updates after the warm-up into this many periods", min=1e-9
    )


@register_lr_scheduler("cosine", dataclass=CosineConfig)
class Cosine(Schedule):
    """Warms up linearly, then lowers the learning rate along half a cosine, which restarts after each period."""

    cfg: CosineConfig

    def __init__(self, cfg: CosineConfig, rates: Sequence[float], total: int | None) -> None:
        super().__init__(cfg, rates, total)
        if cfg.lr_period_updates < 1 and not total:
            raise UserError("cosine needs to know its period. Give --max-update or --lr-period-updates.")
        if cfg.min_lr >= self.peak:
            raise UserError(f"--min-lr {cfg.min_lr} must be below --lr {self.peak}.")
        self.warmup = warmup_length(cfg.warmup_updates, cfg.warmup_ratio, total)
        rest = max((total or 0) - self.warmup, 1)
        self.period = cfg.lr_period_updates if cfg.lr_period_updates >= 1 else rest / cfg.lr_periods

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        if updates < self.warmup:
            first = cfg.min_lr if cfg.warmup_init_lr < 0 else cfg.warmup_init_lr
            return ramp(first, self.peak, updates, self.warmup)
        period, elapsed, restarts = self.period, float(updates - self.warmup), 0.0
        if cfg.t_mult == 1:
            restarts, elapsed = divmod(elapsed, period)
        while elapsed >= period:
            period, elapsed, restarts = period * cfg.t_mult, elapsed - period, restarts + 1
        height = (1 + math.cos(math.pi * elapsed / period)) / 2
        return float(cfg.lr_shrink**restarts * (cfg.min_lr + (self.peak - cfg.min_lr) * height))
