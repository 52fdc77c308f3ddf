"""A run's counters, and the limits at which it stops."""

import dataclasses
import math

from lmkit.config import Config


@dataclasses.dataclass
class Progress:
    """The counters of a training. Checkpoints store them, so they go on after a resume."""

    updates: int = 0
    seconds: float = 0.0  # of training, validating and saving, over all launches
    best: float | None = None  # the best value of --best-checkpoint-metric so far
    stale: int = 0  # validations since `best` last improved
    skipped: int = 0  # non-finite updates in a row

    def is_best(self, score: float, maximize: bool) -> bool:
        """Return whether the score beats all earlier ones, and if so remember it. A non-finite score never does."""
        if not math.isfinite(score):
            return False
        is_better = self.best is None or (score > self.best if maximize else score < self.best)
        if is_better:
            self.best = score
        return is_better

    def is_finished(self, cfg: Config, next_epoch: int) -> bool:
        """Return whether the run has reached a limit other than `--stop-time-hours`."""
        return dataclasses.replace(self, seconds=0.0).limit_reached(cfg, next_epoch) is not None

    def limit_reached(self, cfg: Config, next_epoch: int) -> str | None:
        """Return the limit that the run has reached, such as "--max-update 100", or None."""
        limits, patience = cfg.optimization, cfg.checkpoint.patience
        reached = {
            f"--max-update {limits.max_update}": 0 < limits.max_update <= self.updates,
            f"--max-epoch {limits.max_epoch}": 0 < limits.max_epoch < next_epoch,
            f"--stop-time-hours {limits.stop_time_hours:g}": 0 < limits.stop_time_hours * 3600 <= self.seconds,
            f"--patience {patience}": 0 < patience <= self.stale,
        }
        return next((limit for limit, is_reached in reached.items() if is_reached), None)
