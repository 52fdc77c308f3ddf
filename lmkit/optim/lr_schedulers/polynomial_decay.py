"""`--lr-scheduler polynomial_decay`: a linear warm-up, then polynomial decay, which by default is linear."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.optim.lr_schedulers.base import Schedule, ramp, warmup_length, warmup_ratio_option
from lmkit.registry import register_lr_scheduler


@dataclass
class PolynomialDecayConfig:
    """The options of `--lr-scheduler polynomial_decay`."""

    warmup_updates: int = option(0, "warm up: raise the learning rate linearly over the first N updates", min=0)
    total_num_update: int | None = option(
        None, "reach --end-learning-rate at update N (default: the run's last update)", min=1
    )
    end_learning_rate: float = option(0.0, "the learning rate at the end of the decay", min=0)
    power: float = option(1.0, "the exponent of the learning rate's polynomial decay; 1 is linear", min=0)
    warmup_ratio: float | None = warmup_ratio_option()


@register_lr_scheduler("polynomial_decay", dataclass=PolynomialDecayConfig)
class PolynomialDecay(Schedule):
    """Warms up linearly from 0, then lowers the learning rate along a polynomial, by default a straight line."""

    cfg: PolynomialDecayConfig

    def __init__(self, cfg: PolynomialDecayConfig, rates: Sequence[float], total: int | None) -> None:
        super().__init__(cfg, rates, total)
        self.end = cfg.total_num_update or total or 0
        if not self.end:
            raise UserError("polynomial_decay needs to know its end. Give --max-update or --total-num-update.")
        self.warmup = warmup_length(cfg.warmup_updates, cfg.warmup_ratio, self.end)

    def rate(self, updates: int, epoch: int) -> float:
        cfg = self.cfg
        if self.warmup and updates <= self.warmup:
            return ramp(0, self.peak, updates, self.warmup)
        if updates >= self.end:
            return cfg.end_learning_rate
        left = (self.end - updates) / (self.end - self.warmup)
        return float(cfg.end_learning_rate + (self.peak - cfg.end_learning_rate) * left**cfg.power)
