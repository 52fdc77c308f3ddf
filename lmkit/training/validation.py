"""Evaluating a model on whole splits. The samples and their masks are the same each time."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lmkit.config import Config
from lmkit.data.loading.batching import WINDOW, Position, epoch_batches
from lmkit.data.loading.loader import Loader, MicroBatch
from lmkit.data.randomness import keys
from lmkit.data.storage.folder import MissingSplit
from lmkit.distributed.replicas import Replica
from lmkit.errors import UserError
from lmkit.memory import collect_as_usual
from lmkit.messages import notice
from lmkit.metrics import Scores
from lmkit.modules import keyed_dropout
from lmkit.tasks.base import Split, Task
from lmkit.training.metrics import MetricTotals
from lmkit.training.train_loader import batch_limits, load_checked


class Validation:
    """The evaluation of one split. The split is loaded and checked at once, so a mistake shows before any training."""

    def __init__(self, cfg: Config, task: Task, name: str, longest: int | None) -> None:
        options = self._options = cfg.dataset
        self._task, self.split = task, Split(name, combine=options.combine_valid_subsets, seed=options.validation_seed)
        self.results: list[dict[str, Any]] | None = None  # what `Task.results` gave in the last run
        self.dataset = load_checked(task, self.split, longest, options.skip_invalid_size_inputs_valid_test)
        self._limits = batch_limits(
            self.dataset, options.max_tokens_valid or options.max_tokens, options.batch_size_valid or options.batch_size
        )

    def run(self, replica: Replica, advance: Callable[[float], None] = lambda _: None) -> dict[str, float]:
        """Return the split's metrics, on every rank. `advance` is called with the number of samples just scored."""
        totals, predictions = self.score(replica, advance)
        if not totals.losses.means():
            raise UserError(f"The split {self.split.name!r} has no targets to score. Give it more data, or labels.")

        def all_metrics() -> dict[str, float]:
            own = self._task.evaluate(self.split, predictions)
            self.results = self._task.results(self.split, predictions)
            return totals.log_row() | {name: float(value) for name, value in own.items()}

        return replica.group.from_first(all_metrics)

    def score(self, replica: Replica, advance: Callable[[float], None]) -> tuple[MetricTotals, dict[int, Any]]:
        """Return the split's summed metrics, and its predictions by sample id.

        `replica` is this rank's model. `advance` is called with the number of samples just scored, for a progress bar.
        """
        return self._score_batches(replica, self._batches(), advance)

    def predictions_in_parts(self, replica: Replica, advance: Callable[[float], None]) -> Iterator[dict[int, Any]]:
        """Yield the predictions by sample id, for one range of consecutive samples after another.

        `replica` is this rank's model. `advance` is called with the number of samples just scored, for a progress bar.
        """
        batches: list[np.ndarray] = []
        done, seen, highest = 0, 0, -1
        for indices in self._batches():
            batches.append(indices)
            seen, highest = seen + len(indices), max(highest, int(indices.max()))
            if seen == highest + 1 and seen - done >= WINDOW:  # no earlier sample is left for a later batch
                yield self._score_batches(replica, batches, advance)[1]
                batches, done = [], seen
        if batches:
            yield self._score_batches(replica, batches, advance)[1]

    def _batches(self) -> Iterator[np.ndarray]:
        start = Position(self._options.validation_seed, epoch=0)
        plan = epoch_batches(self.dataset, self._limits, start, shuffle=False)
        return (indices for indices, _ in itertools.islice(plan, self._options.max_valid_steps))

    def _score_batches(
        self, replica: Replica, batches: Iterable[np.ndarray], advance: Callable[[float], None]
    ) -> tuple[MetricTotals, dict[int, Any]]:
        """Evaluate these batches of sample indices. Return the summed metrics, and the predictions by sample id.

        The batches are sharded round-robin across the ranks, and every rank gets the whole result.
        """
        options, group, seed = self._options, replica.group, self._options.validation_seed
        jobs = ((indices, seed, 0) for indices in itertools.islice(batches, group.rank, None, group.size))
        totals, start = MetricTotals(replica.objective), time.perf_counter()
        predictions: dict[int, Any] = {}
        replica.objective.eval()
        collect_as_usual()
        with torch.no_grad(), Loader(self.dataset, 0, options.data_buffer_size, replica.device.stage) as loader:
            for micro_batch, scores in self._scored(replica, loader.load(jobs)):
                totals.add(scores, micro_batch.batch)
                if scores.predictions is not None:
                    predictions.update(zip(micro_batch.batch["id"].tolist(), scores.predictions, strict=True))
                advance(micro_batch.batch["nsentences"] * group.size)
        ranks = group.gather((totals.state_dict(), predictions))
        totals = MetricTotals.of_ranks(replica.objective, [state for state, _ in ranks])
        totals.seconds = time.perf_counter() - start
        return totals, dict(sorted(item for _, found in ranks for item in found.items()))

    def _scored(self, replica: Replica, micro_batches: Iterator[MicroBatch]) -> Iterator[tuple[MicroBatch, Scores]]:
        """Yield each batch with its scores. A batch that runs out of memory is scored again in halves.

        Under FSDP2, a rank that has no batches left makes dummy passes until all ranks are done.
        """
        again: list[MicroBatch] = []
        seed = self._options.validation_seed
        while True:
            micro_batch = again.pop() if again else next(micro_batches, None)
            has_work = micro_batch is not None
            if replica.is_sharded:
                has_work = bool(replica.group.highest(has_work)[0])
            if not has_work:
                return
            batch = (micro_batch or MicroBatch.of(self.dataset, (np.zeros(1, np.int64), seed, 0))).batch
            replica.device.seed(int(keys(seed, batch["id"][0])[0]))
            with keyed_dropout(seed, 0, np.asarray(batch["id"])):
                scores = replica.run(batch)
            if micro_batch and scores:
                yield micro_batch, scores
            elif micro_batch:
                again += reversed(micro_batch.halves("Lower --tokens-per-sample."))


def valid_split_names(cfg: Config) -> list[str]:
    """Return the names in `--valid-subset`, each once."""
    return list(dict.fromkeys(name.strip() for name in cfg.dataset.valid_subset.split(",") if name.strip()))


def validations(cfg: Config, task: Task, longest: int | None, hint: str = "") -> list[Validation]:
    """Return a `Validation` for each name in `--valid-subset`. `hint` ends the error message for a missing split.

    `longest` is the most tokens that the model takes in a sample, or None.
    """
    options, names = cfg.dataset, valid_split_names(cfg)
    if not names:
        raise UserError(f"--valid-subset names no split.{hint}")
    try:
        found = [Validation(cfg, task, name, longest) for name in names]
    except MissingSplit as error:
        raise UserError(f"{error}{hint}") from None
    if not (options.combine_valid_subsets or options.ignore_unused_valid_subsets):
        unused = [part for name in names for part in task.parts(name) if part not in names]
        if unused:
            notice(f"{', '.join(unused)} will not be scored. See --valid-subset and --combine-valid-subsets.")
    return found
