"""`--lr-scheduler wsd` (warm-up, stable, decay), the default learning-rate schedule."""

from dataclasses import dataclass

from lmkit.config import option
from lmkit.optim.lr_schedulers.base import Schedule, ramp
from lmkit.registry import register_lr_scheduler


@dataclass
class WarmupStableDecayConfig:
    """The options of `--lr-scheduler wsd`."""

    warmup_updates: int | None = option(
        None, "warm up: raise the learning rate linearly over the first N updates", min=0
    )
    warmup_fraction: float | None = option(
        None,
        "without --warmup-updates, warm up over this fraction of the run (default: a fifth, within 50 to 2000 updates)",
        min=0,
        max=1,
        aliases=("warmup_ratio",),
    )
    decay_fraction: float = option(
        0.4, "lower the learning rate linearly over this final fraction of the run", min=0, max=1
    )
    total_num_update: int | None = option(
        None, "reach --end-learning-rate at update N (default: the run's last update)", min=1
    )
    end_learning_rate: float = option(0.0, "the learning rate at the end of the decay", min=0)


@register_lr_scheduler("wsd", dataclass=WarmupStableDecayConfig)
class WarmupStableDecay(Schedule):
    """Warms up, holds the peak learning rate, then decays linearly. A run without a known end never decays."""

    cfg: WarmupStableDecayConfig

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        total = cfg.total_num_update or self.total or 0
        warmup = cfg.warmup_updates
        if warmup is None and cfg.warmup_fraction is not None and total:
            warmup = round(total * cfg.warmup_fraction)
        elif warmup is None:  # after a shorter warm-up, a small model may long predict only word frequencies
            warmup = min(max(total // 5, 50), 2000) if total else 500
        if updates < warmup:
            return ramp(0, self.peak, updates + 1, warmup)
        decay_from = max(total - round(total * cfg.decay_fraction), warmup)
        if total <= decay_from or updates <= decay_from:
            return self.peak
        return ramp(self.peak, cfg.end_learning_rate, min(updates, total) - decay_from, total - decay_from)
