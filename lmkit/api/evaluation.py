"""`lmkit.validate`, and the set-up that `lmkit-validate` and `lmkit-eval-lm` share."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lmkit.api.folder_task import task_from_folder
from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest
from lmkit.api.ranks import on_ranks
from lmkit.api.request import Outcome, Request
from lmkit.api.zero_shot import ZeroShot, ZeroShotConfig
from lmkit.config import Config, option
from lmkit.config.resolve import EVALUATION, Resolved, Schema, resolve
from lmkit.config.settings import Setting, last_value, settings_from
from lmkit.errors import UserError
from lmkit.progress import progress_bar
from lmkit.tasks.base import Task

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint
    from lmkit.distributed.group import Group
    from lmkit.distributed.replicas import Replica
    from lmkit.training.log import Log


def validate(data: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
    """Score a model on the validation split of a data folder, and return the metrics as a dict.

    The dict has keys such as "split", "loss" (in bits) and "accuracy". If `valid_subset` names several splits, it is
    that of the first, and its key "other_splits" holds the dicts of the others by name.

    Args:
        data: The data folder that `lmkit.preprocess` has written.
        **options: The flags of `lmkit-validate`, with underscores. `path` is the model, and is required. The task and
            its options default to those of the model's training.

    Raises:
        UserError: An option, the model or the data is wrong.
    """
    if data is not None:
        options["data"] = data
    first, *others = call_isolated(lambda: run_validation(KeywordRequest("validate", options)))
    result: dict[str, Any] = first
    if others:
        result["other_splits"] = {row["split"]: row for row in others}
    return result


def run_validation(request: Request) -> Outcome:
    """Score the model on each split of `--valid-subset`. The result's `value` lists a dict of metrics per split."""
    return on_ranks(request, functools.partial(_validate_as_rank, request))


def _validate_as_rank(request: Request, group: "Group") -> Outcome:
    from lmkit.training.validation import validations

    checkpoint, resolved, user = _open_with_options(request, validation_schema(), follows_folder=True)
    if resolved.sections["choices"].zero_shot:
        return Outcome(value=ZeroShot(checkpoint, resolved, user, group).validate())
    is_language_model = checkpoint.name("task") in ("language_modeling", "masked_lm", "bert_pretraining")
    if is_language_model and resolved.names["task"] == "sentence_ranking":
        raise UserError(
            f"{checkpoint.source} has no ranking head. Add --zero-shot to score the choices with the language model, "
            "or fine-tune it."
        )
    evaluation = Evaluation.of(model_path(request), checkpoint, resolved, group)
    rows = []
    with evaluation.log() as log:
        for validation in validations(evaluation.cfg, evaluation.task, evaluation.replica.objective.max_positions):
            with progress_bar(validation.split.name, len(validation.dataset)) as advance:
                metrics = validation.run(evaluation.replica, advance)
            rows.append({"split": validation.split.name, "num_updates": evaluation.checkpoint.updates} | metrics)
            log.write(rows[-1])
    return Outcome(value=rows)


@dataclasses.dataclass
class ModelSource:
    """Options that name the model to open."""

    path: str = option(
        "", "the model: a checkpoint, a Hugging Face folder or hf:NAME; the task's options default to its training's"
    )
    model_overrides: dict[str, Any] = option(
        {}, "a Python dict of options that replace those saved in the checkpoint; flags do the same"
    )


def evaluation_schema(**sections: type) -> Schema:
    """Return which options a command that runs a trained model takes. `sections` adds its own config dataclasses."""
    return dataclasses.replace(EVALUATION, sections={"common_eval": ModelSource, **sections, **EVALUATION.sections})


def validation_schema() -> Schema:
    """Return which options `lmkit-validate` takes."""
    return evaluation_schema(choices=ZeroShotConfig)


def model_path(request: Request) -> str:
    """Return the value of `--path`, which is required."""
    return required_model(last_value(request.early, "common_eval.path"))


def required_model(path: str | None) -> str:
    """Return the path, or raise the `UserError` for a missing `--path`."""
    if not path:
        raise UserError("--path MODEL is required, as in --path checkpoints/checkpoint_best.pt.")
    return str(path)


def task_and_inherited(
    request: Request, checkpoint: "Checkpoint", follows_folder: bool = True
) -> tuple[list[Setting], list[Setting]]:
    """Return the setting by which the data folder chooses the task, if any, and the settings of the checkpoint."""
    from lmkit.checkpoint.inheritance import for_evaluation

    task = task_from_folder(request, for_evaluation(checkpoint, request.early)) if follows_folder else []
    return task, for_evaluation(checkpoint, [*task, *request.early])


def _open_with_options(
    request: Request,
    schema: Schema,
    implied: Sequence[Setting] = (),
    adapt: Callable[["Checkpoint"], "Checkpoint"] | None = None,
    follows_folder: bool = False,
) -> tuple["Checkpoint", Resolved, list[Setting]]:
    """Open the model of `--path`. Return it, the command's options, and the settings that override the model's.

    With `follows_folder`, the data folder may choose the task.
    """
    source = model_path(request)
    from lmkit.checkpoint.inheritance import for_evaluation
    from lmkit.checkpoint.shards import deferring_reads
    from lmkit.interop import open_model

    with deferring_reads():
        checkpoint = open_model(source)
    if adapt:
        checkpoint = adapt(checkpoint)
    task, inherited = task_and_inherited(request, checkpoint, follows_folder)
    user = [*implied, *task, *request.settings(schema, [*inherited, *task])]
    own = [setting for setting in user if setting.name == "model_overrides"]
    overrides = resolve(Schema({"common_eval": ModelSource}, {}), own).sections["common_eval"].model_overrides
    user = [*settings_from(overrides, "--model-overrides"), *user]
    return checkpoint, resolve(schema, user, for_evaluation(checkpoint, user)), user


@dataclasses.dataclass
class Evaluation:
    """A trained model on this rank's device, with its task set up on the data to score."""

    cfg: Config
    sections: Mapping[str, Any]  # the options by section, including the command's own sections
    checkpoint: "Checkpoint"
    task: Task
    replica: "Replica"

    @classmethod
    def set_up(
        cls,
        request: Request,
        schema: Schema,
        group: "Group",
        implied: Sequence[Setting] = (),
        adapt: Callable[["Checkpoint"], "Checkpoint"] | None = None,
    ) -> "Evaluation":
        """Load the model of `--path` and open the data.

        `implied` are settings that the command adds to the user's. `adapt` may change the checkpoint once it is open.
        """
        checkpoint, resolved, _ = _open_with_options(request, schema, implied, adapt)
        return cls.of(model_path(request), checkpoint, resolved, group)

    @classmethod
    def of(cls, source: str, checkpoint: "Checkpoint", resolved: Resolved, group: "Group") -> "Evaluation":
        """Build the checkpoint's model with these options, and open the data. `source` is the value of `--path`."""
        from lmkit.checkpoint.compatibility import check_architecture, dictionary_difference
        from lmkit.distributed.device import Device
        from lmkit.training.parallelize import build_for_ranks, is_sharded, parallelize
        from lmkit.training.setup import build_objective, set_up_task

        cfg = resolved.config()
        check_architecture(checkpoint, cfg)
        device = Device.choose(cfg.common)
        task = set_up_task(cfg, checkpoint, exactly=True)
        if difference := dictionary_difference(checkpoint, task.dictionary):
            raise UserError(f"{source}: {difference}. Preprocess with its own: --tokenizer {source}")

        build = functools.partial(build_objective, cfg, task, checkpoint, exactly=True)
        objective = build_for_ranks(build, checkpoint, is_deferred=is_sharded(cfg.distributed_training, group))
        replica = parallelize(objective, cfg.distributed_training, device, group, training=False)
        return cls(cfg, resolved.sections, checkpoint, task, replica)

    def log(self) -> "Log":
        """Return a logger that prints metrics in the format of `--log-format`."""
        from lmkit.training.log import Log

        return Log(self.cfg, is_first=self.replica.group.is_first)
