"""Sets up a training from its settings, as a new run, a fine-tuning or a resumed run, and runs it."""

import contextlib
import dataclasses
import functools
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lmkit.checkpoint.compatibility import (
    changed_settings,
    check_architecture,
    run_difference,
    start_difference,
    weights_fingerprint,
)
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.inheritance import for_fine_tuning, for_resuming
from lmkit.checkpoint.own_checkpoints import BEST, LAST
from lmkit.checkpoint.run_record import RunRecord
from lmkit.checkpoint.save_folder import SaveFolder, newest_checkpoint
from lmkit.config import Config
from lmkit.config.fields import flag_of, plain
from lmkit.config.presets import follows_recipe
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.schema import CheckpointConfig, TuningConfig
from lmkit.config.settings import Setting
from lmkit.distributed.device import Device
from lmkit.distributed.group import Group
from lmkit.errors import UserError
from lmkit.files import exclusive
from lmkit.messages import notice, unless_repeated, warn
from lmkit.ownership import output_path
from lmkit.registry import FAIRSEQ_PREFIX
from lmkit.tasks.base import Task
from lmkit.training.log import METRICS, Log, claim_logs
from lmkit.training.objective import Objective
from lmkit.training.parallelize import build_for_ranks, is_sharded, parallelize
from lmkit.training.setup import build_objective, set_up_task
from lmkit.training.trainer import Trainer

DEFAULT_MAX_UPDATE = 2000
_LORA_RATE_FACTOR = 10  # adapters start at zero, and need about ten times the rate of full fine-tuning
_HIGHEST_LORA_RATE = 1e-3


@dataclasses.dataclass
class Origin:
    """The checkpoints that a training starts from. They are read first, since they decide which options exist."""

    in_folder: Checkpoint | None  # the newest checkpoint in the save folder
    resumed: Checkpoint | None  # the checkpoint whose training goes on; usually `in_folder`
    pretrained: Checkpoint | None  # the model to fine-tune, of which only the weights and the architecture are taken

    @classmethod
    def find(cls, options: CheckpointConfig, open_model: Callable[[str], Checkpoint], group: Group) -> "Origin":
        """Open the checkpoint that a run resumes or fine-tunes, if there is one.

        It is the save folder's newest checkpoint, or that of `--restore-file` or `--finetune-from-model`.
        """
        folder = Path(options.save_dir).expanduser()
        newest = _newest_for_all(folder, group, not options.no_last_checkpoints)
        if options.restore_file == LAST:
            start = options.finetune_from_model
            if newest and (difference := start_difference(newest, start, open_model)):
                raise _another_run(newest, difference)
            return cls(newest, newest, open_model(start) if start and not newest else None)
        if not Path(options.restore_file).expanduser().exists():
            inside = folder / options.restore_file
            hint = f" Did you mean {inside}?" if inside.exists() else " Check its path."
            raise UserError(f"--restore-file {options.restore_file} does not exist.{hint}")
        restored = open_model(options.restore_file)
        # fairseq's recipes fine-tune by restoring a file and resetting all else.
        if (options.reset_optimizer and options.reset_dataloader) or not restored.training:
            return cls(newest, None, restored)
        return cls(newest, restored, None)

    @classmethod
    def fresh(cls, options: CheckpointConfig, open_model: Callable[[str], Checkpoint]) -> "Origin":
        """Return what a new run starts from: the checkpoint of `--restore-file` or `--finetune-from-model`, if any.

        Checkpoints that are already in the save folder are ignored.
        """
        start = options.finetune_from_model if options.restore_file == LAST else options.restore_file
        return cls(None, None, open_model(start) if start else None)

    def inherited(self, user: Sequence[Setting]) -> list[Setting]:
        """Return the settings that the run takes from its checkpoint, such as the architecture."""
        if self.resumed:
            return for_resuming(self.resumed, user)
        return for_fine_tuning(self.pretrained, user) if self.pretrained else []


def _newest_for_all(folder: Path, group: Group, trust_last: bool) -> Checkpoint | None:
    """Return the folder's newest checkpoint. The first rank chooses it, so that all ranks read the same file."""
    newest = newest_checkpoint(folder, trust_last) if group.is_first else None
    source = group.from_first(lambda: newest.source if newest else None)
    if group.is_first or source is None:
        return newest
    if not Path(source).exists():
        raise UserError(f"Rank {group.rank} cannot see {source}. Choose a --save-dir that all machines share.")
    return Checkpoint.read(Path(source), verified=True)


def prepare(user: Sequence[Setting], origin: Origin, announces_defaults: bool = True) -> tuple[Config, Task, Device]:
    """Return a training's complete config, its task and its device, given the options that the `user` has set.

    `origin` holds the checkpoint to resume or fine-tune, if any. Raises a `UserError` if that does not fit the run.
    """
    cfg = resolve(TRAINING, user, origin.inherited(user)).config()
    device = Device.choose(cfg.common)
    task = set_up_task(cfg, origin.resumed or origin.pretrained, exactly=origin.pretrained is None)
    _check_origin(origin, cfg, task)
    with unless_repeated(not announces_defaults):
        _fill_defaults(cfg, origin, task)
    return cfg, task, device


def starting_objective(cfg: Config, task: Task, origin: Origin) -> Objective:
    """Return the model and the criterion, with the weights that the training starts from."""
    objective = build_objective(cfg, task, origin.resumed or origin.pretrained, exactly=origin.resumed is not None)
    if not any(parameter.requires_grad for parameter in objective.parameters()):
        raise UserError(f"--arch {cfg.names['model']} has no parameters to train.")
    return objective


def train(
    user: Sequence[Setting], origin: Origin, group: Group, keeps_metrics: bool = True
) -> tuple[signal.Signals | None, dict[str, Any]]:
    """Train on this rank, with the options that the `user` has set, from the checkpoint in `origin` if it has one.

    The caller must have locked the save folder. With `keeps_metrics`, metrics.jsonl is written there. Returns the
    signal that stopped the run or None, and a dict of the paths of the run's checkpoints and metrics.
    """
    cfg, task, device = prepare(user, origin)
    cfg.distributed_training.distributed_world_size = group.size
    record = _open_record(cfg, origin) if keeps_metrics else None
    folder = SaveFolder(cfg.checkpoint, origin.in_folder, record)
    if record and not cfg.checkpoint.no_save and not cfg.dataset.disable_validation:
        folder.check_best_is_free()
    build, start = functools.partial(starting_objective, cfg, task, origin), origin.resumed or origin.pretrained
    objective = build_for_ranks(build, start, is_deferred=is_sharded(cfg.distributed_training, group))
    trainer = Trainer(cfg, task, parallelize(objective, cfg.distributed_training, device, group, training=True), folder)
    if len(set(map(repr, group.gather(trainer.fingerprint)))) > 1:
        raise UserError("The ranks see different training data under one path. Give every machine the same copy.")
    _announce(trainer, is_pretrained=origin.pretrained is not None)
    if origin.pretrained and group.is_first:  # which writes the checkpoints
        trainer.start_weights = weights_fingerprint(origin.pretrained)
    if origin.resumed:
        trainer.restore(origin.resumed)
        notice(f"Resuming from {origin.resumed.source}, after update {trainer.progress.updates}.")
        changes = list(changed_settings(origin.resumed.config, cfg))
        for change in changes:
            notice(f"{change}.")
        if changes and trainer.finished_at():  # as in a sweep that forgets to change the save folder
            warn(
                f"Nothing is trained with the changed options, because {folder.path} holds a finished run. "
                "For a new run, choose another --save-dir."
            )
    origin.in_folder = origin.resumed = origin.pretrained = start = None  # frees their memory
    with Log(cfg, record, group.is_first) as log, device.compiler(cfg.common.compile):
        stopped_by = trainer.run(log)
    if stopped_by:
        saved = "Nothing is saved" if cfg.checkpoint.no_save else "Run the same command to resume"
        notice(f"Stopped by {stopped_by.name} after update {trainer.progress.updates}. {saved}.")
    elif not cfg.checkpoint.no_save:
        notice(f"Done after update {trainer.progress.updates}. The checkpoints are in {folder.path}.")
    return stopped_by, _run_files(cfg, log)


def _announce(trainer: Trainer, is_pretrained: bool) -> None:
    """Print the size of the model and of the data, where the training runs, and whether it follows a recipe."""
    arch, optimizer = trainer.cfg.names["model"], trainer.cfg.names["optimizer"]
    size = sum(parameter.numel() for parameter in trainer.objective.parameters())
    samples = len(trainer.train_loader.dataset(1))
    where = str(trainer.replica.device)
    if trainer.group.size > 1:
        ranks = "sharded ranks" if trainer.replica.is_sharded else "ranks"
        where = f"{trainer.group.size} {ranks} of {where}"
    name = "The model" if is_pretrained else arch  # an imported model takes only its design from the architecture
    notice(f"{name} has {size:,} parameters. Training on {samples:,} samples, on {where}.")
    if follows_recipe(arch, optimizer):
        notice(f"The optimizer is {optimizer}, with the recipe of {arch}.")
    trained = sum(parameter.numel() for parameter in trainer.objective.parameters() if parameter.requires_grad)
    if trained < size:
        how = f", with LoRA of rank {rank}" if (rank := trainer.cfg.tuning.lora_rank) else ""
        notice(f"{trained:,} of the parameters train ({100 * trained / size:.3g}%){how}. The others are frozen.")


def _run_files(cfg: Config, log: Log) -> dict[str, Any]:
    """Return a dict of the paths of a run's save folder, best and last checkpoints, and metrics.jsonl.

    If the run wrote no metrics.jsonl, the dict has the logged metrics themselves, under "metrics".
    """
    options = cfg.checkpoint
    folder = Path(options.save_dir).expanduser()
    files: dict[str, Any] = {"save_dir": str(folder)}
    if not options.no_save and (folder / BEST).exists():
        files["best_checkpoint"] = str(folder / BEST)
    if not options.no_save and not options.no_last_checkpoints and (folder / LAST).exists():
        files["last_checkpoint"] = str(folder / LAST)
    if log.unrecorded_rows is None:
        files["metrics_file"] = str(folder / METRICS)
    else:
        files["metrics"] = log.unrecorded_rows
    return files


def _open_record(cfg: Config, origin: Origin) -> RunRecord | None:
    """Open the save folder's run.json, and list the log files in it as written by this run.

    If other files have their names, this raises a `UserError`, or under `--no-save` warns and returns None.
    """
    try:
        record = RunRecord(Path(cfg.checkpoint.save_dir).expanduser())
        claim_logs(record, cfg, is_resumed=origin.in_folder is not None)
    except UserError as error:
        if not cfg.checkpoint.no_save:
            raise
        warn(f"{error} Going on without metrics.jsonl.")
        return None
    return record


def lock_save_folder(options: CheckpointConfig, stack: contextlib.ExitStack) -> bool:
    """Keep other runs out of the save folder until `stack` closes, and return True.

    If the folder is in use or cannot be written, raise a `UserError`. A run with `--no-save`, which would only write
    its log there, gets a warning and False instead.
    """
    folder = output_path(options.save_dir, "--save-dir")
    try:
        stack.enter_context(exclusive(folder, "--save-dir"))
    except UserError as error:
        if not options.no_save:
            raise
        warn(f"{error} Going on without metrics.jsonl.")
        return False
    return True


def _another_run(checkpoint: Checkpoint, difference: str) -> UserError:
    return UserError(
        f"{checkpoint.source} is from another run: {difference}. Nothing was changed. "
        "For a new run, choose another --save-dir."
    )


def _check_origin(origin: Origin, cfg: Config, task: Task) -> None:
    """Raise a `UserError` if a checkpoint to resume or fine-tune does not fit this run's task, model or data."""
    options = cfg.checkpoint
    if origin.in_folder and (difference := run_difference(origin.in_folder, cfg, task)):
        raise _another_run(origin.in_folder, difference)
    if origin.resumed and origin.resumed is not origin.in_folder:
        if difference := run_difference(origin.resumed, cfg, task):
            raise UserError(f"{origin.resumed.source} is from another run: {difference}. See --finetune-from-model.")
    if origin.resumed and (difference := _tuning_difference(origin.resumed, cfg)):
        raise UserError(
            f"{origin.resumed.source} is from another run: {difference}. Nothing was changed. To start from its "
            "weights, give it to --finetune-from-model, with another --save-dir."
        )
    if origin.pretrained:
        check_architecture(origin.pretrained, cfg)
    elif not origin.resumed and cfg.tuning.lora_rank:
        warn("--lora-rank freezes the model's random weights. To adapt a pretrained model, add --finetune-from-model.")
    resets = options.reset_optimizer or options.reset_dataloader or options.reset_meters or options.reset_lr_scheduler
    if options.restore_file != LAST or (resets and origin.resumed):
        warn(
            "--restore-file and --reset-* apply on every launch, so this command would start over if it were "
            "run again. To resume, drop them; --finetune-from-model needs no such care."
        )


def _tuning_difference(checkpoint: Checkpoint, cfg: Config) -> str | None:
    """Describe an option of LoRA or freezing that differs from the checkpoint's, so that its run cannot go on."""
    saved = plain(TuningConfig()) | checkpoint.config.get("tuning", {})
    for name, value in plain(cfg.tuning).items():
        may_change = name == "freeze" and cfg.checkpoint.reset_optimizer and not cfg.tuning.lora_rank
        if value != saved[name] and not may_change:
            return f"{flag_of(name)} is {saved[name] or 'unset'} there and {value or 'unset'} here"
    return None


def _lora_rate(full_rate: float) -> float:
    """Return the default learning rate for LoRA, given that for fine-tuning all weights."""
    raised = min(float(f"{_LORA_RATE_FACTOR * full_rate:.3g}"), _HIGHEST_LORA_RATE)
    return max(raised, full_rate)


def _fill_defaults(cfg: Config, origin: Origin, task: Task) -> None:
    """Set the defaults that depend on the task or on other options: learning rate, run length and checkpoint metric."""
    limits, saving = cfg.optimization, cfg.checkpoint
    if origin.resumed and not saving.finetune_from_model:
        saving.finetune_from_model = origin.resumed.config["checkpoint"]["finetune_from_model"]
    follows_fairseq = cfg.names["optimizer"] == "adam" or cfg.names["optimizer"].startswith(FAIRSEQ_PREFIX)
    if "optimization.lr" not in cfg.given:
        if saving.finetune_from_model or origin.pretrained:
            limits.lr = [float(f"{rate * task.fine_tuning_rate:.3g}") for rate in limits.lr]
            if cfg.tuning.lora_rank:
                limits.lr = [_lora_rate(rate) for rate in limits.lr]
        if follows_fairseq:
            notice(f"Without --lr the rate is {limits.lr[0]:g}; fairseq's own default of 0.25 would diverge.")
    if not (limits.max_update or limits.max_epoch or limits.stop_time_hours or saving.patience > 0):
        if follows_fairseq or "optimization.max_update" in cfg.given:
            notice("This run has no limit. Ctrl-C saves it and stops.")
        elif task.default_epochs:
            is_fine_tuning = saving.finetune_from_model or origin.pretrained
            limits.max_epoch = (
                task.default_epochs if is_fine_tuning else task._epochs_from_scratch(cfg.dataset.train_subset)
            )
            notice(f"Training for {limits.max_epoch} epochs; --max-epoch or --max-update sets another length.")
        else:
            limits.max_update = getattr(cfg.lr_scheduler, "total_num_update", None) or DEFAULT_MAX_UPDATE
            notice(f"Training for {limits.max_update:,} updates; --max-update sets another number.")
    if "checkpoint.best_checkpoint_metric" not in cfg.given:
        saving.best_checkpoint_metric = task.goal[0]
    if flag := task._flag_for_metric(saving.best_checkpoint_metric):
        raise UserError(f"--best-checkpoint-metric {saving.best_checkpoint_metric} needs {flag}. Add it.")
    if "checkpoint.maximize_best_checkpoint_metric" not in cfg.given:
        metric = saving.best_checkpoint_metric
        saving.maximize_best_checkpoint_metric = (
            task.goal[1] if metric == task.goal[0] else metric.endswith(task.higher_is_better)
        )
    if saving.patience > 0 and cfg.dataset.disable_validation:
        raise UserError("--patience needs validations. Drop it, or --disable-validation.")
