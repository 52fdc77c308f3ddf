"""`lmkit.train`, and the work of `lmkit-train`."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkit.api.folder_task import task_from_folder
from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest
from lmkit.api.ranks import on_ranks, planned_ranks
from lmkit.api.request import Outcome, Request
from lmkit.api.training_file import TranslatedRequest, with_translated_file
from lmkit.config.resolve import TRAINING, Schema, early_settings, resolve
from lmkit.config.schema import CheckpointConfig
from lmkit.config.settings import Setting, last_value
from lmkit.data.storage.parallel import holds_pairs
from lmkit.registry import ARCHITECTURES, TASKS

if TYPE_CHECKING:
    from lmkit.distributed.group import Group
    from lmkit.training.launch import Origin


@dataclasses.dataclass(frozen=True)
class Run:
    """What a training has left in its save folder. Returned by `lmkit.train`.

    Attributes:
        save_dir: The folder of the checkpoints and of metrics.jsonl.
        best_checkpoint: The checkpoint with the best validation score, or None if the run does not validate or save.
        last_checkpoint: The latest checkpoint, or None with `no_save` or `no_last_checkpoints`.
        metrics: The rows of metrics.jsonl, oldest first, including those from before a resume. Each is a dict with
            keys such as "split", "num_updates" and "loss".
    """

    save_dir: Path
    best_checkpoint: Path | None
    last_checkpoint: Path | None
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None, **options: Any) -> Run:
    """Train a model, or resume the training in `save_dir`, and return the `Run` with its metrics and checkpoints.

    Ctrl-C, or a notebook's interrupt button, saves a checkpoint and then raises `KeyboardInterrupt`.

    Args:
        data: The data folder that `lmkit.preprocess` has written, or a list of folders, one for each epoch in turn.
        **options: The flags of `lmkit-train`, with underscores, such as `task="masked_lm"`, `max_update=100` and
            `save_dir="run"`. `config` names a YAML or JSON file of options or of Hugging Face's `TrainingArguments`,
            and `user_dir` a plugin or a list of plugins.

    Raises:
        UserError: An option or the data is wrong.
        RunError: The run could not go on, as on a full disk.
    """
    if data is not None:
        options["data"] = data
    result = call_isolated(lambda: run_training(KeywordRequest("train", options)))
    best, last = result.get("best_checkpoint"), result.get("last_checkpoint")
    metrics = _read_rows(Path(result["metrics_file"])) if "metrics_file" in result else result.get("metrics", [])
    return Run(Path(result["save_dir"]), Path(best) if best else None, Path(last) if last else None, metrics)


def _read_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a crash has torn the line; the next launch sets it aside
            rows.append(json.loads(line))
    return rows


def run_training(request: Request) -> Outcome:
    """Train with the user's options, in this process or in worker processes that it starts.

    The result's `value` is a dict with `save_dir` and, where they exist, the paths `best_checkpoint`, `last_checkpoint`
    and `metrics_file`. A run that writes no metrics file gives the list `metrics` instead.
    """
    request = with_translated_file(request)
    all_settings = functools.partial(request.settings, TRAINING)
    if last_value(request.early, "checkpoint.dry_run"):
        options = checkpoint_options(request.early, all_settings)
        if options.dry_run:
            _dry_run(request, options)
            return Outcome(value={"save_dir": options.save_dir})
    return on_ranks(request, functools.partial(_train_as_rank, request))


def _train_as_rank(request: Request, group: "Group") -> Outcome:
    from lmkit.checkpoint.shards import deferring_reads
    from lmkit.interop import open_model
    from lmkit.training import launch

    if isinstance(request, TranslatedRequest):
        request.print_notices()
    options = checkpoint_options(request.early, functools.partial(request.settings, TRAINING))
    with contextlib.ExitStack() as stack:
        is_locked = group.is_first and launch.lock_save_folder(options, stack)
        with deferring_reads():
            origin = launch.Origin.find(options, open_model, group)
        settings = training_settings(request, origin)
        stopped_by, files = launch.train(settings, origin, group, keeps_metrics=is_locked)
    return Outcome(128 + stopped_by if stopped_by else 0, group.from_first(lambda: files))


def _dry_run(request: Request, options: CheckpointConfig) -> None:
    """Do `--dry-run`: print the run's size and each rank's estimated memory, without starting the ranks."""
    from lmkit.checkpoint.shards import deferring_reads
    from lmkit.distributed.group import Group
    from lmkit.interop import open_model
    from lmkit.training.dry_run import dry_run
    from lmkit.training.launch import Origin

    job = planned_ranks(request.early)
    if job.rank:
        return
    if isinstance(request, TranslatedRequest):
        request.print_notices()
    with deferring_reads():
        origin = Origin.find(options, open_model, Group())
    ranks_per_machine = job.size if job.local_size is None else job.local_size
    dry_run(training_settings(request, origin), origin, job.size, ranks_per_machine)


def training_settings(request: Request, origin: "Origin", schema: Schema = TRAINING) -> list[Setting]:
    """Return all the user's settings. If the run needs the real fairseq, and that is there, they choose its parts."""
    from lmkit.interop.fairseq_plugins.choosing import settings_on_best_library

    task = task_from_folder(request, origin.pretrained.settings("task", "_name")) if origin.pretrained else []
    settings = settings_on_best_library(
        functools.partial(_settings, request, origin, schema, task), request.early, origin, schema
    )
    if isinstance(request, TranslatedRequest):
        request.print_flags(schema, settings, origin.inherited(settings))
    return settings


def _settings(
    request: Request, origin: "Origin", schema: Schema, task: Sequence[Setting], marks: Sequence[Setting]
) -> list[Setting]:
    """Return `marks`, `task` and the user's settings. As in fairseq, pairs of texts need no `--task translation`."""
    implied = [*marks, *task]
    if not last_value(request.early, "task._name") and _means_translation(request, origin):
        implied.append(Setting("task", "translation", "--task"))
    inherited = origin.inherited([*implied, *request.early])
    return [*implied, *request.settings(schema, [*inherited, *implied])]


def _means_translation(request: Request, origin: "Origin") -> bool:
    """Return whether a command without `--task` is for translation, and not for the task of its checkpoint."""
    start = origin.resumed or origin.pretrained
    if start and not TASKS.is_built_in(start.name("task") or ""):
        return False  # a plugin's task may read pairs too
    arch = last_value(request.early, "model._name")
    if not start and arch in ARCHITECTURES and ARCHITECTURES[arch].target == "encoder_decoder":
        return True
    return any(map(holds_pairs, request.possible_data()))


def checkpoint_options(
    early: Sequence[Setting], all_settings: Callable[[Sequence[Setting]], Sequence[Setting]]
) -> CheckpointConfig:
    """Return the options for saving and resuming. They are read first, since a checkpoint supplies other options.

    `early` are the user's option values that are known so far. `all_settings` returns all of them, and is called only
    if a value refers to another option, as `save_dir: runs/${model.encoder_layers}` does.
    """
    own = early_settings("checkpoint", early)
    if any(setting.interpolate and "${" in str(setting.value) for setting in own):
        return resolve(TRAINING, all_settings([])).config().checkpoint
    options: CheckpointConfig = resolve(Schema({"checkpoint": CheckpointConfig}, {}), own).sections["checkpoint"]
    return options
