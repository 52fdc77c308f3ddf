"""Warm-up, stable, decay: the default. A run without a known end stays at the stable rate."""

from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule, ramp
from lmkit.registry import register_lr_scheduler


@dataclass
class WarmupStableDecayConfig:
    warmup_updates: int | None = option(None, "raise the rate linearly over N updates", min=0)
    warmup_fraction: float | None = option(
        None, "or over this share of the run (default: a fifth, but from 50 to 2000 updates)", min=0, max=1
    )
    decay_fraction: float = option(0.4, "lower the rate linearly over this last share of the run", min=0, max=1)
    total_num_update: int | None = option(None, "reach the end rate at update N (default: the last)", min=1)
    end_learning_rate: float = option(0.0, "the rate at the end", min=0)


@register_lr_scheduler("wsd", dataclass=WarmupStableDecayConfig)
class WarmupStableDecay(Schedule):
    cfg: WarmupStableDecayConfig

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        total = cfg.total_num_update or self.total or 0
        warmup = cfg.warmup_updates
        if warmup is None and cfg.warmup_fraction is not None and total:
            warmup = round(total * cfg.warmup_fraction)
        elif warmup is None:  # with less, a small model can stay at the loss of word frequencies for long
            warmup = min(max(total // 5, 50), 2000) if total else 500
        if updates < warmup:
            return ramp(0, self.peak, updates + 1, warmup)
        decay_from = max(total - round(total * cfg.decay_fraction), warmup)
        if total <= decay_from or updates <= decay_from:
            return self.peak
        return ramp(self.peak, cfg.end_learning_rate, min(updates, total) - decay_from, total - decay_from)
