"""Scoring whole splits. The samples, their masks and so the figures are the same each time."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from lmkit.config import Config
from lmkit.data.batching import Position, epoch_batches
from lmkit.data.folder import MissingSplit
from lmkit.data.loader import Loader
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split, Task
from lmkit.training.device import Device
from lmkit.training.feed import batch_limits, load_checked
from lmkit.training.objective import Objective
from lmkit.training.tally import Tally


class Validation:
    """One split, loaded and checked at once, so that a mistake shows before any training."""

    def __init__(self, cfg: Config, task: Task, name: str, longest: int | None) -> None:
        options = self._options = cfg.dataset
        self._task, self.split = task, Split(name, combine=options.combine_valid_subsets, seed=options.validation_seed)
        self.results: list[dict[str, Any]] | None = None  # the task's, of the last run
        self.dataset = load_checked(task, self.split, longest, options.skip_invalid_size_inputs_valid_test)
        self._limits = batch_limits(
            self.dataset, options.max_tokens_valid or options.max_tokens, options.batch_size_valid or options.batch_size
        )

    def run(
        self, objective: Objective, device: Device, advance: Callable[[float], None] = lambda _: None
    ) -> dict[str, float]:
        """The split's figures. `advance` gets the number of samples of each batch."""
        tally, predictions = self.score(objective, device, advance)
        if not tally.losses.means():
            raise UserError(f"The split {self.split.name!r} has no targets to score. Give it more data, or labels.")
        own, self.results = self._task.evaluate(self.split, predictions), self._task.results(self.split, predictions)
        return tally.figures() | {name: float(value) for name, value in own.items()}

    def score(
        self, objective: Objective, device: Device, advance: Callable[[float], None]
    ) -> tuple[Tally, dict[int, Any]]:
        """The sums, and the predictions by sample id."""
        options = self._options
        seed = options.validation_seed
        plan = epoch_batches(self.dataset, self._limits, Position(seed, epoch=0), shuffle=False)
        tally, start = Tally(objective.criterion.weights), time.perf_counter()
        predictions: dict[int, Any] = {}
        objective.eval()
        device.seed(seed)
        with torch.no_grad(), device.precision(), Loader(self.dataset, ahead=options.data_buffer_size) as loader:
            for batch, _ in loader.load(itertools.islice(plan, options.max_valid_steps)):
                scores = objective(device.put(batch))
                tally.add(scores, batch)
                if scores.predictions is not None:
                    predictions.update(zip(batch["id"].tolist(), scores.predictions, strict=True))
                advance(batch["nsentences"])
        tally.seconds = time.perf_counter() - start
        return tally, predictions


def validations(cfg: Config, task: Task, longest: int | None, cure: str = "") -> list[Validation]:
    """One for each name in `--valid-subset`. `cure` ends the message about a missing split."""
    options = cfg.dataset
    names = list(dict.fromkeys(name.strip() for name in options.valid_subset.split(",") if name.strip()))
    if not names:
        raise UserError(f"--valid-subset names no split.{cure}")
    try:
        found = [Validation(cfg, task, name, longest) for name in names]
    except MissingSplit as error:
        raise UserError(f"{error}{cure}") from None
    if not (options.combine_valid_subsets or options.ignore_unused_valid_subsets):
        unused = [part for name in names for part in task.parts(name) if part not in names]
        if unused:
            notice(f"{', '.join(unused)} will not be scored. See --valid-subset and --combine-valid-subsets.")
    return found
