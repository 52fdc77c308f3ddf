"""A linear warm-up from 0, then a polynomial fall; with the default power, a linear one."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.optim.lr_schedulers.base import Schedule, ramp
from lmkit.registry import register_lr_scheduler


@dataclass
class PolynomialDecayConfig:
    warmup_updates: int = option(0, "raise the rate from 0 over N updates", min=0)
    total_num_update: int | None = option(None, "reach the end rate at update N (default: the last)", min=1)
    end_learning_rate: float = option(0.0, "the rate at the end", min=0)
    power: float = option(1.0, "the exponent of the fall", min=0)


@register_lr_scheduler("polynomial_decay", dataclass=PolynomialDecayConfig)
class PolynomialDecay(Schedule):
    cfg: PolynomialDecayConfig

    def __init__(self, cfg: PolynomialDecayConfig, rates: Sequence[float], total: int | None) -> None:
        super().__init__(cfg, rates, total)
        self.end = cfg.total_num_update or total or 0
        if not self.end:
            raise UserError("polynomial_decay needs to know its end. Give --max-update or --total-num-update.")

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        if cfg.warmup_updates and updates <= cfg.warmup_updates:
            return ramp(0, self.peak, updates, cfg.warmup_updates)
        if updates >= self.end:
            return cfg.end_learning_rate
        left = (self.end - updates) / (self.end - cfg.warmup_updates)
        return float(cfg.end_learning_rate + (self.peak - cfg.end_learning_rate) * left**cfg.power)
