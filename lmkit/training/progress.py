"""How far a run has come, and whether that is far enough."""

import dataclasses
import math

from lmkit.config import Config


@dataclasses.dataclass
class Progress:
    updates: int = 0
    seconds: float = 0.0  # of training, validating and saving, over all launches
    best: float | None = None  # of --best-checkpoint-metric
    stale: int = 0  # validations since it last improved
    skipped: int = 0  # non-finite updates in a row

    def is_best(self, score: float, maximize: bool) -> bool:
        """Whether the score beats all earlier ones, in which case it is remembered."""
        better = self.best is None or (score > self.best if maximize else score < self.best)
        if better and math.isfinite(score):
            self.best = score
        return better and math.isfinite(score)

    def is_finished(self, cfg: Config, next_epoch: int) -> bool:
        """Return whether the run has reached a limit other than that of time."""
        return dataclasses.replace(self, seconds=0.0).limit_reached(cfg, next_epoch) is not None

    def limit_reached(self, cfg: Config, next_epoch: int) -> str | None:
        limits, patience = cfg.optimization, cfg.checkpoint.patience
        reached = {
            f"--max-update {limits.max_update}": 0 < limits.max_update <= self.updates,
            f"--max-epoch {limits.max_epoch}": 0 < limits.max_epoch < next_epoch,
            f"--stop-time-hours {limits.stop_time_hours:g}": 0 < limits.stop_time_hours * 3600 <= self.seconds,
            f"--patience {patience}": 0 < patience <= self.stale,
        }
        return next((limit for limit, is_reached in reached.items() if is_reached), None)
