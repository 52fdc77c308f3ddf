"""The training loop. It updates, logs, validates and saves until the run reaches a limit or gets a signal."""

import contextlib
import dataclasses
import functools
import math
import signal
import time
from numbers import Real
from typing import NamedTuple

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.save_folder import SaveFolder, update_name
from lmkit.checkpoint.saver import Saver
from lmkit.checkpoint.score_basis import basis_difference, score_basis
from lmkit.config import Config
from lmkit.config.fields import plain
from lmkit.data.loading.batching import Position
from lmkit.distributed.replicas import Replica
from lmkit.distributed.stop_request import StopRequest
from lmkit.errors import RunError, UserError, suggestion
from lmkit.memory import collect_as_usual
from lmkit.messages import notice, warn
from lmkit.models.heads import Heads, named_heads
from lmkit.registry import LR_SCHEDULERS
from lmkit.tasks.base import Task
from lmkit.training.data_watch import DataWatch
from lmkit.training.length import planned_updates
from lmkit.training.log import Log
from lmkit.training.metrics import MetricTotals
from lmkit.training.profile import Profile
from lmkit.training.progress import Progress
from lmkit.training.reporters.base import Row, Status
from lmkit.training.results import describe_split, results_of
from lmkit.training.train_loader import Step, TrainLoader
from lmkit.training.updater import Outcome, Updater
from lmkit.training.validation import valid_split_names, validations

_NO_VALID_SPLIT = " Preprocess with --validpref, or add --disable-validation."


class _Boundary(NamedTuple):
    """The point after an update, at which a validation or a save may be due."""

    epoch: int
    ends_epoch: bool
    applied: bool  # False if the update was skipped, as for a non-finite gradient


class Trainer:
    """Trains a model on this rank. Call `restore` to resume from a checkpoint, and then `run`.

    Args:
        cfg: The run's config.
        task: The task, which supplies the datasets.
        replica: This rank's model and criterion, on their device.
        folder: The save folder, into which checkpoints are written.
    """

    def __init__(self, cfg: Config, task: Task, replica: Replica, folder: SaveFolder) -> None:
        self.cfg, self.task, self.replica = cfg, task, replica
        self.objective, self.group = replica.objective, replica.group
        self.saver = Saver(folder, self.group, replica.is_sharded)
        longest, validates = self.objective.max_positions, not cfg.dataset.disable_validation
        valid_names = valid_split_names(cfg) if validates else []
        self._watch = DataWatch(task, [cfg.dataset.train_subset, *valid_names])
        self.train_loader = TrainLoader(cfg, task, longest, self.group, self._watch)
        self.validations = validations(cfg, task, longest, _NO_VALID_SPLIT) if validates else []
        self._valid_data = plain(task.fingerprint(self.validations[0].split.name)) if validates else None
        folder.basis = score_basis(cfg.to_dict(), self._valid_data)
        self.start_weights: str | None = None  # the fingerprint of the pretrained model that the run started from
        self.updater = Updater(cfg, replica)
        limits = cfg.optimization
        self.total = planned_updates(cfg, self.train_loader)
        self.schedule = LR_SCHEDULERS[cfg.names["lr_scheduler"]].target(cfg.lr_scheduler, limits.lr, self.total)
        self.schedule._attach(self.updater.optimizer)
        self.progress, self.position = Progress(), Position(cfg.common.seed)
        self.interval = MetricTotals(self.objective)  # the metrics summed since the last `train` row
        self.fingerprint = plain(task.fingerprint(cfg.dataset.train_subset))
        self._splits = {name: describe_split(task, name) for name in [cfg.dataset.train_subset, *valid_names]}
        self._validated: list[Row] = []  # the rows of the latest validation
        self._clock_zero = 0.0  # the `time.monotonic()` that corresponds to 0 in `progress.seconds`
        self._saved_at = 0.0  # the `progress.seconds` of the last save
        self._saved_updates = 0
        self._pending: _Boundary | None = None  # set while an update's validation and save are not done yet

    def finished_at(self) -> str | None:
        """Return the limit at which the run has already ended, such as "--max-update 100", or None if work is left."""
        return None if self._pending else self._limit_reached()

    def run(self, log: Log) -> signal.Signals | None:
        """Train until the run reaches a limit. Returns the signal that stopped it earlier, or None."""
        if limit := self.finished_at():
            notice(f"This run has already finished: it reached {limit}. Raise that limit to train on.")
            last_epoch = self.position.epoch if self.position.samples else self.position.epoch - 1
            for row in self._validate(last_epoch):
                log.show(row)
            log.end("finished")  # it may have been killed just after its last save
            return None
        collect_as_usual()
        log.start(self.progress.updates, self.fingerprint)
        self._clock_zero, self._saved_at = time.monotonic() - self.progress.seconds, self.progress.seconds
        self._saved_updates = self.progress.updates
        with StopRequest() as stop:
            try:
                asked = self._loop(log, stop)
            except BaseException as error:
                self._save_after_error()
                log.end("failed" if isinstance(error, Exception) else "stopped", _reason(error))
                raise
        if log.failure:
            log.end("failed", _reason(log.failure))
            raise log.failure
        if asked and not self._limit_reached():
            log.end("stopped", f"Stopped by {asked.name} after update {self.progress.updates}.")
            return asked
        log.end("finished")
        return None

    def _loop(self, log: Log, stop: StopRequest) -> signal.Signals | None:
        """Make updates until the run must stop. Returns the signal that arrived, if any."""
        if self._pending and self._finish_update(log, is_asked_to_stop=False):
            return None
        self.updater.poll = functools.partial(self._time_and_signal, stop, log)
        steps = self.train_loader.steps(self.position, self.replica.device.stage)
        profile = Profile(self.replica.device, self.cfg.common.profile and self.group.is_first)
        begun_epoch = 0
        with contextlib.closing(steps), contextlib.closing(profile):
            while True:
                if self.position.epoch != begun_epoch:
                    begun_epoch = self.position.epoch
                    self.train_loader.dataset(begun_epoch, self.position.seed)  # as in fairseq, it is loaded first
                    self.task._begin_epoch(begun_epoch)
                start = time.perf_counter()
                with profile.update():
                    step = profile.wait_for(steps)
                    rate = self._rate(step.epoch)
                    outcome = self.updater.update(step.micro_batches, step.filler, rate, self.progress.updates)
                if self.progress.updates in (0, 1):
                    self._check_ranks_agree()
                self._count(step, outcome, start)
                self._log_update(step, outcome, log)
                asked = self._tick(outcome)
                if self._limit_reached() and self.interval.samples:
                    log.write(self._row("train_tail", step.epoch, self.interval.log_row()))
                if self._finish_update(log, is_asked_to_stop=asked is not None):
                    return asked

    def _time_and_signal(self, stop: StopRequest, log: Log) -> tuple[float, int]:
        """Return the training time so far in seconds, and the signal that asks this rank to stop, or 0."""
        number = int(stop.signal or 0)
        if not number and (log.reader_has_left or log.failure):
            number = signal.SIGPIPE.value
        return time.monotonic() - self._clock_zero, number

    def _tick(self, outcome: Outcome) -> signal.Signals | None:
        """Update the run's clock, and return the signal that asks it to stop, if any.

        The ranks have agreed on both during the update, so that they all stop and save after the same one.
        """
        self.progress.seconds, asked = outcome.polled if self.group.size > 1 else self.updater.poll()
        return signal.Signals(int(asked)) if asked else None

    def _count(self, step: Step, outcome: Outcome, start: float) -> None:
        """Advance the data position and the counters after an update. From here on, the run can be saved again."""
        self.position = step.position
        if outcome.status == "applied":
            self.progress.updates, self.progress.skipped = self.progress.updates + 1, 0
            outcome.totals.seconds = time.perf_counter() - start
            self.interval.merge(outcome.totals)
        self._pending = _Boundary(step.epoch, step.ends_epoch, outcome.status == "applied")
        self.updater.is_stepping = False

    def _log_update(self, step: Step, outcome: Outcome, log: Log) -> None:
        """Report an update to the live display, and write a `train` row at every `--log-interval`."""
        if outcome.status == "overflow" and self.updater.loss_scale:
            notice(f"float16 overflowed; the loss scale is now {self.updater.loss_scale.value:g}.")
        elif outcome.status == "non-finite":
            self._skip(step)
        else:
            log.status(Status(self.progress.updates, self.total, step.epoch, outcome.totals.log_row()))
            if self.progress.updates % self.cfg.common.log_interval == 0:
                row = self._row("train", step.epoch, self.interval.log_row())
                self.interval = MetricTotals(self.objective)
                log.write(row)

    def _finish_update(self, log: Log, is_asked_to_stop: bool) -> bool:
        """Validate and save, if either is due after this update. Returns whether the run stops here."""
        boundary, progress = self._pending, self.progress
        assert boundary is not None
        if self._limit_reached() and progress.updates == self._saved_updates == 0:
            raise RunError(
                "The run has ended without a single update, since every loss or gradient was non-finite. Nothing is "
                "saved. Check the data and the criterion, or lower --lr."
            )
        best_before, stale_before = progress.best, progress.stale
        try:
            score, is_best = self._validate_if_due(boundary, log)
            if boundary.ends_epoch:
                self.schedule._end_epoch(progress.updates, boundary.epoch, score)
            stopping = bool(self._limit_reached() or is_asked_to_stop)
            self._pending = None
            self._save_if_due(boundary, score, is_best, stopping)
        except BaseException:  # a resumed run starts with this validation
            self._pending = boundary
            progress.best, progress.stale = best_before, stale_before
            raise
        self.saver.wait(only_if_done=not stopping)
        if stopping:
            self.group.highest(0)  # a barrier: no rank exits before the checkpoint is written
        return stopping

    def _save_after_error(self) -> None:
        """Save the last complete update, if the first rank can do so alone and the weights are finite."""
        options, progress = self.cfg.checkpoint, self.progress
        if options.no_save or not self.group.is_first or progress.updates == self._saved_updates or progress.skipped:
            return
        lost = f"The updates after {self._saved_updates} are not saved"
        if self.replica.is_sharded or self.updater.is_stepping:
            notice(f"{lost}.")
            return
        try:
            if self._has_finite_weights():
                epoch = self._pending.epoch if self._pending else self.position.epoch
                self.saver.save(self.checkpoint, self._resumable([], epoch), epoch)
                notice(f"Saved update {progress.updates} before stopping.")
        except Exception as error:  # the first error is the one to report
            notice(f"{lost}: {error}")

    def _skip(self, step: Step) -> None:
        """Warn that a non-finite update was skipped, or raise a `RunError` after too many in a row."""
        self.progress.skipped += 1
        ids = [
            int(index)
            for own in self.group.gather([each.batch["id"] for each in step.micro_batches])
            for batch in own
            for index in batch
        ]
        samples = ", ".join(map(str, ids[:32])) + (f" and {len(ids) - 32} more" if len(ids) > 32 else "")
        found = f"non-finite loss or gradient in update {self.progress.updates + 1}, on the samples {samples}"
        if self.progress.skipped >= self.cfg.optimization.max_skipped_updates:
            self.saver.wait()
            raise RunError(
                f"Stopped after {self.progress.skipped} non-finite updates in a row; the checkpoints are "
                f"unchanged. The last was a {found}. Lower --lr, or see them with lmkit-inspect --sample-ids."
            )
        warn(f"Skipped a {found}.")

    def _validate_if_due(self, boundary: _Boundary, log: Log) -> tuple[float | None, bool]:
        """Validate if that is due. Returns `--best-checkpoint-metric` or None, and whether it is the best so far."""
        options, saving, progress = self.cfg.dataset, self.cfg.checkpoint, self.progress
        intervals = (options.validate_interval_updates, saving.save_interval_updates)
        due = boundary.applied and any(every and progress.updates % every == 0 for every in intervals)
        if boundary.ends_epoch and options.validate_interval:
            due = due or boundary.epoch % options.validate_interval == 0
        due = due and progress.updates >= options.validate_after_updates
        if not self.validations or not (due or self._limit_reached()):
            return None, False
        rows = self._validated = self._validate(boundary.epoch)
        score = self._score(rows[0])
        is_best = progress.is_best(score, saving.maximize_best_checkpoint_metric)
        if due:  # the closing validation must not use up the patience of a run that is later extended
            progress.stale = 0 if is_best else progress.stale + 1
        if progress.best is not None:
            rows[0][f"best_{saving.best_checkpoint_metric}"] = progress.best
        if is_best and not saving.no_save:
            self.saver.wait()
            is_best = not self.group.from_first(lambda: self.saver.folder.has_better_model(score))
        for row, validation in zip(rows, self.validations, strict=True):
            log.write(row)
            log.keep_results(row, validation.results, is_best)
        return score if math.isfinite(score) else None, is_best

    def _save_if_due(self, boundary: _Boundary, score: float | None, is_best: bool, stopping: bool) -> None:
        """Write the checkpoints that are due. `score` is that of the validation after this update, if any."""
        options = self.cfg.checkpoint
        if options.no_save:
            return
        epoch, ends_epoch = boundary.epoch, boundary.ends_epoch
        due_names = functools.partial(self.saver.folder.names, self.progress.updates, epoch, ends_epoch)
        if score is not None and options.keep_best_checkpoints > 0:  # the names then depend on the folder's files
            self.saver.wait()
            names = self.group.from_first(lambda: due_names(score, is_best))
        else:
            names = due_names(score, is_best)
        due = names or (ends_epoch and epoch % options.save_interval == 0)
        due = due or 0 < options.save_interval_minutes * 60 < self.progress.seconds - self._saved_at
        if stopping and not self.progress.is_finished(self.cfg, self.position.epoch):
            names = self._resumable(names, epoch)
        if stopping or is_best or (due and not self.progress.skipped):
            self._save(names, epoch)

    def _resumable(self, names: list[str], epoch: int) -> list[str]:
        """Return the checkpoint file `names`, plus a numbered one to resume from under `--no-last-checkpoints`."""
        name = update_name(epoch, self.progress.updates)
        return [*names, name] if self.cfg.checkpoint.no_last_checkpoints and name not in names else names

    def _save(self, names: list[str], epoch: int) -> None:
        """Write a checkpoint under these names and as checkpoint_last.pt. All ranks must call it."""
        if self.group.highest(not self._has_finite_weights())[0]:
            self.saver.wait()
            raise RunError("The weights are no longer finite, so the checkpoints stay as they are. Lower --lr.")
        self._check_ranks_agree()
        self.saver.save(self.checkpoint, names, epoch)
        if names or not self.cfg.checkpoint.no_last_checkpoints:
            self._saved_updates = self.progress.updates
        (self._saved_at,) = self.group.highest(time.monotonic() - self._clock_zero)

    def _check_ranks_agree(self) -> None:
        """Raise a `UserError` if a fairseq plugin has given the ranks different weights. All ranks must call it."""
        if self.group.size == 1 or self.replica.is_sharded or not self.updater.runs_fairseq_code:
            return
        trained = (parameter.detach() for parameter in self.objective.parameters() if parameter.requires_grad)
        if len(set(self.group.gather(repr(sum(float(each.double().sum()) for each in trained))))) > 1:
            raise UserError(
                "The ranks' weights differ. The plugin changes them from one rank's own gradients, as it does if it "
                "calls optimizer.step() in train_step, or backward in the optimizer's step. Train it on one rank, "
                "and raise --update-freq instead."
            )

    def _has_finite_weights(self) -> bool:
        trained = (parameter for parameter in self.objective.parameters() if parameter.requires_grad)
        return all(self.replica.local(parameter).isfinite().all() for parameter in trained)  # a frozen mask may be -inf

    def checkpoint(self) -> Checkpoint:
        """Return a checkpoint of the run as it is now: the weights, the tokenizer and all state needed to resume."""
        updater, tokenizer = self.updater, self.task.tokenizer
        training = {
            "progress": dataclasses.asdict(self.progress),
            "position": self.position.state_dict(),
            "data": self.fingerprint,
            "valid_data": self._valid_data,
            "start_weights": self.start_weights,
            "splits": self._splits,
            "results": self._current_results(),
            "pending": self._pending and list(self._pending),
            "interval": self.interval.state_dict(),
            "schedule": self.schedule.state_dict(),
            "task": self.task._state_dict(),
            "dtype": str(self.replica.device.dtype).removeprefix("torch."),
            "loss_scale": updater.loss_scale.state_dict() if updater.loss_scale else None,
            "optimizer": None if self.cfg.checkpoint.no_save_optimizer_state else updater.optimizer.state_dict(),
        }
        weights, heads = self.objective.model.state_dict(), self.task.heads
        return Checkpoint(
            "this run",
            self.cfg.to_dict(),
            weights,
            tokenizer.dictionary,
            tokenizer.name,
            tokenizer.files(),
            self.task.assets,
            self.objective.criterion.state_dict(),
            training,
            heads=dataclasses.replace(heads, named=named_heads(weights)) if isinstance(heads, Heads) else None,
            plugin_layers=self.objective.plugin_layers,
        )

    def _current_results(self) -> dict[str, dict[str, float]]:
        """Return each validation split's metrics, if they were measured on the weights as they are now."""
        return {
            row["split"]: {name: float(value) for name, value in results_of(row).items() if isinstance(value, Real)}
            for row in self._validated
            if row["num_updates"] == self.progress.updates
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restore the training state from a checkpoint, except for the parts that a `--reset-*` flag names.

        The model must have the checkpoint's weights already.
        """
        resets, names, state = self.cfg.checkpoint, self.cfg.names, checkpoint.training
        self.start_weights = state.get("start_weights")
        self.task._load_state_dict(state.get("task", {}))
        if not resets.reset_dataloader:
            self.position = Position.from_state_dict(state["position"])
        if resets.reset_optimizer:
            return
        self.progress = Progress(**state["progress"] | {"skipped": 0})
        if state.get("pending") and not resets.reset_dataloader:
            self._pending = _Boundary(*state["pending"])
        if not self.validations:
            self._valid_data = state.get("valid_data")
        changed = basis_difference(score_basis(checkpoint.config, state.get("valid_data")), self.saver.folder.basis)
        if changed and self.progress.best is not None:
            notice(f"The best score so far no longer counts, since {changed} has changed.")
        if changed or resets.reset_meters:
            self.progress.best, self.progress.stale = None, 0
        if not resets.reset_meters:
            self.interval = MetricTotals(self.objective, state["interval"])
        if not resets.reset_lr_scheduler and checkpoint.name("lr_scheduler") == names["lr_scheduler"]:
            self.schedule.load_state_dict(state["schedule"])
        if self.updater.loss_scale and state["loss_scale"]:
            self.updater.loss_scale.load_state_dict(state["loss_scale"])
        if checkpoint.name("optimizer") != names["optimizer"]:
            raise UserError(
                f"{checkpoint.source} was trained with --optimizer {checkpoint.name('optimizer')}. "
                "Use that one, or add --reset-optimizer."
            )
        if not self.updater.load_optimizer(checkpoint) and not self._limit_reached():
            warn(f"{checkpoint.source} has no optimizer state, so the optimizer starts anew.")

    def _validate(self, epoch: int) -> list[Row]:
        self._watch.check()
        if self.validations:
            self.task._begin_validation(epoch)
        return [self._row(v.split.name, epoch, v.run(self.replica)) for v in self.validations]

    def _score(self, row: Row) -> float:
        """Return the value of `--best-checkpoint-metric` among a validation's metrics, `row`.

        If there is no such metric, it saves a checkpoint and raises a `UserError`.
        """
        metric = self.cfg.checkpoint.best_checkpoint_metric
        if metric not in row or metric == "split":
            if not self.cfg.checkpoint.no_save:  # the updates so far are not lost to a typing error
                self._save(self._resumable([], self.position.epoch), self.position.epoch)
            self.saver.wait()
            self.group.highest(0)
            hint = suggestion(metric, row) or f" They are: {', '.join(list(row)[1:])}."
            raise UserError(f"--best-checkpoint-metric {metric} is not among the validation's metrics.{hint}")
        return float(row[metric])

    def _row(self, split: str, epoch: int, metrics: dict[str, float]) -> Row:
        """Return a log row of these metrics. As in fairseq, its `lr` is the rate of the next update."""
        row: Row = {"split": split, "epoch": epoch, "num_updates": self.progress.updates}
        scale = {"loss_scale": self.updater.loss_scale.value} if self.updater.loss_scale else {}
        if "gflops" in metrics and (peak := self.replica.device.peak_flops):
            metrics = metrics | {"mfu": 100 * metrics["gflops"] * 1e9 / (peak * self.group.size)}
        return row | metrics | {"lr": self._rate(epoch)} | scale

    def _rate(self, epoch: int) -> float:
        return float(self.schedule.rate(self.progress.updates, epoch))

    def _limit_reached(self) -> str | None:
        least, position = self.cfg.optimization.stop_min_lr, self.position
        if least >= 0 and position.epoch > 1 and not position.samples and self._rate(position.epoch - 1) <= least:
            return f"--stop-min-lr {least:g}"
        return self.progress.limit_reached(self.cfg, position.epoch)


def _reason(error: BaseException) -> str:
    """Return the first line of an error's message, for run.json."""
    text = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0].removesuffix(": ")
