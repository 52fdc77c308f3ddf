"""The length of a run in updates, and the options that are given as fractions of it."""

import math

from lmkit.config import Config
from lmkit.errors import UserError
from lmkit.training.train_loader import TrainLoader


def planned_updates(cfg: Config, loader: TrainLoader) -> int | None:
    """Return the number of updates that the schedule spans, or None if the run has no limit of updates or epochs.

    Options such as `--last-epoch-fraction` and `--save-interval-fraction` are turned into numbers of updates in `cfg`.
    """
    limits = cfg.optimization
    if limits.last_epoch_fraction < 1 and limits.max_epoch:
        before, after = loader.count_updates(limits.max_epoch - 1), loader.count_updates(limits.max_epoch)
        last = before + math.ceil(round(limits.last_epoch_fraction * (after - before), 6))
        limits.max_update = min(limits.max_update or last, last)
    total = limits.max_update or loader.count_updates(limits.max_epoch) or None

    if fraction := cfg.common.log_interval_fraction:
        cfg.common.log_interval = _share(total, fraction, "--log-interval-fraction")
    if fraction := cfg.dataset.validate_interval_fraction:
        cfg.dataset.validate_interval_updates = _share(total, fraction, "--validate-interval-fraction")
    if fraction := cfg.checkpoint.save_interval_fraction:
        cfg.checkpoint.save_interval_updates = _share(total, fraction, "--save-interval-fraction")
    return total


def _share(total: int | None, fraction: float, flag: str) -> int:
    if not total:
        raise UserError(f"{flag} needs to know the length of the run. Give --max-update or --max-epoch.")
    return math.ceil(total * fraction)
