"""The options that a command takes from a checkpoint's config. The user's own settings win over all of them."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.provenance import require_same_provider
from lmkit.config.fields import options_of
from lmkit.config.presets import follows_recipe
from lmkit.config.resolve import EVALUATION
from lmkit.config.selection import ON_FAIRSEQ, is_on_fairseq
from lmkit.config.settings import Setting, last_value
from lmkit.models.embedding_spec import OWN_TASK
from lmkit.registry import ARCHITECTURES, FAIRSEQ_PREFIX, TASKS

_DATA_LOCATION = ("data", "data_path", "tokenizer")  # task options that say where the training data was


def _keeps(section: str, checkpoint: Checkpoint, user: Sequence[Setting]) -> bool:
    """Return whether the user names no other task, model or so on than the checkpoint's. `section` says which."""
    saved = checkpoint.name(section)
    return last_value(user, f"{section}._name") in (None, saved, saved and saved.removeprefix(FAIRSEQ_PREFIX))


def _check_kept_parts(checkpoint: Checkpoint, user: Sequence[Setting], *sections: str) -> None:
    for section in sections:
        if _keeps(section, checkpoint, user):
            require_same_provider(checkpoint, section)


def for_resuming(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return the options that a resumed run takes from its checkpoint.

    They are the task, the sample length, the model's options, `--model-transform`, LoRA, `--freeze`, and the optimizer
    of the model's recipe. If the user names another task or model, that one is not inherited, and resuming is refused
    later.
    """
    if not _keeps("task", checkpoint, user):
        return []
    named = [section for section in ("criterion", "optimizer", "lr_scheduler") if last_value(user, f"{section}._name")]
    _check_kept_parts(checkpoint, user, "task", "model", "model_transform", *named)
    model = checkpoint.settings("model") if _keeps("model", checkpoint, user) else []
    task = checkpoint.settings("task", "_name", "tokens_per_sample")
    return [*task, *model, *_transform(checkpoint, user), *checkpoint.settings("tuning"), *_recipe(checkpoint)]


def _recipe(checkpoint: Checkpoint) -> list[Setting]:
    """Return the setting that chooses the checkpoint's optimizer, if it is the one in its architecture's recipe.

    A recipe chooses the optimizer only for a model with random weights, so a resumed run must inherit that choice.
    """
    if follows_recipe(checkpoint.name("model"), checkpoint.name("optimizer")):
        return checkpoint.settings("optimizer", "_name")
    return []


def for_fine_tuning(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return what fine-tuning inherits: the task, the sample length, the model's options and its transform.

    If the samples are longer than the model's maximum positions, the maximum is raised. The command's `--arch`, or its
    task's `pretrained_arch`, may switch on tunable options that the checkpoint has left off, such as an attention
    window. That architecture's sample length then applies too.
    """
    _check_kept_parts(checkpoint, user, "task", "model", "model_transform")
    model, task = checkpoint.settings("model"), checkpoint.settings("task", "_name", "tokens_per_sample")
    if last_value(user, "task._name"):
        task += _own_task(checkpoint, user)
    if last_value(user, "model._name") and (marks := _on_fairseq(checkpoint, user)):
        return [*task, *marks] if _keeps("task", checkpoint, user) else marks  # as in fairseq, the flags decide
    if _task_extends_model(checkpoint, user):
        model = [setting for setting in model if setting.name != "_name"]
    length, wanted = last_value(user, "task.tokens_per_sample"), _wanted_defaults(checkpoint, user)

    left_off = [setting for setting in model if setting.value is None or setting.value is False]
    switched_on = [dataclasses.replace(each, value=wanted[each.name]) for each in left_off if wanted.get(each.name)]
    if switched_on:
        length = length or wanted.get("tokens_per_sample")
        if length:
            task.append(Setting("task.tokens_per_sample", length, checkpoint.source, optional=True))
    model += switched_on
    if str(length).isdigit():
        limits = [setting for setting in model if "positions" in setting.name and type(setting.value) is int]
        model += [dataclasses.replace(limit, value=length) for limit in limits if limit.value < int(length)]
    return [*task, *model, *_transform(checkpoint, user)]


def _own_task(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return the task that an imported model was made for, with its options, unless the user names another.

    A model of sentence-transformers has one. Its config names the task that fine-tunes it as a plain encoder.
    """
    options = json.loads(checkpoint.assets.get(OWN_TASK, b"{}"))
    if not options or last_value(user, "task._name") not in (None, options["_name"]):
        return []
    if not TASKS.is_built_in(options["_name"]):  # a plugin has the name
        return []
    return dataclasses.replace(checkpoint, config={"task": options}).settings("task")


def _on_fairseq(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return `[ON_FAIRSEQ]` if the checkpoint's model or the user's parts are the real fairseq's, or else nothing."""
    is_saved_so = str(checkpoint.name("model")).startswith(FAIRSEQ_PREFIX)
    return [ON_FAIRSEQ] if is_saved_so or is_on_fairseq(EVALUATION, user) else []


def _transform(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return the checkpoint's `--model-transform` and its options, or nothing if the user names another transform."""
    return checkpoint.settings("model_transform") if _keeps("model_transform", checkpoint, user) else []


def _wanted_defaults(checkpoint: Checkpoint, user: Sequence[Setting]) -> dict[str, Any]:
    """Return the defaults that fine-tuning takes from `--arch`, or else from the task's `pretrained_arch`.

    They are `tokens_per_sample`, and the model options that may differ from the checkpoint's.
    """
    task, arch, saved = last_value(user, "task._name"), last_value(user, "model._name"), checkpoint.name("model") or ""
    if saved not in ARCHITECTURES or arch == saved:
        return {}
    if not arch and task in TASKS:
        arch = TASKS[task].target.pretrained_arch
    if arch not in ARCHITECTURES:
        return {}
    options = options_of(ARCHITECTURES[saved].options())
    tunable = {name for name, field in options.items() if field.metadata.get("tunable")}
    defaults = {key.rpartition(".")[2]: value for key, value in ARCHITECTURES[arch].defaults({}).items()}
    return {name: value for name, value in defaults.items() if name in {*tunable, "tokens_per_sample"}}


def _task_extends_model(checkpoint: Checkpoint, user: Sequence[Setting]) -> bool:
    """Return whether the task's default model extends the checkpoint's, as a table encoder extends BERT.

    That is so if its config class is a subclass. Fine-tuning then builds the task's model.
    """
    task, saved = last_value(user, "task._name"), checkpoint.name("model")
    own = TASKS[task].defaults({}).get("arch") if task in TASKS else None
    if own not in ARCHITECTURES or saved not in ARCHITECTURES:
        return False
    return ARCHITECTURES[str(saved)].options() in ARCHITECTURES[str(own)].options().__mro__[1:]


def for_evaluation(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return the checkpoint's options that affect metrics, so that evaluation reproduces the run's own validation."""
    _check_kept_parts(checkpoint, user, "task", "model", "model_transform")
    batch_limits = ("batch_size", "max_tokens", "batch_size_valid", "max_tokens_valid")
    inherited = checkpoint.settings("model") + _transform(checkpoint, user) + _precision(checkpoint)
    inherited += checkpoint.settings("dataset", "fixed_validation_seed")
    if str(checkpoint.name("task")).startswith(FAIRSEQ_PREFIX):  # such a task may read these when it makes any split
        inherited += checkpoint.settings("common", "seed") + checkpoint.settings("dataset", "train_subset")
    if not any(last_value(user, f"dataset.{name}") for name in (*batch_limits, "max_sentences")):
        inherited += checkpoint.settings("dataset", *batch_limits)
    if own_task := _own_task(checkpoint, user):
        return [*inherited, *own_task]
    if not _keeps("task", checkpoint, user):
        return [*inherited, *checkpoint.settings("task", "tokens_per_sample")]
    _check_kept_parts(checkpoint, user, "criterion")
    criterion = checkpoint.settings("criterion") if _keeps("criterion", checkpoint, user) else []
    task = [setting for setting in checkpoint.settings("task") if setting.name not in _DATA_LOCATION]
    return [*inherited, *task, *criterion]


def _precision(checkpoint: Checkpoint) -> list[Setting]:
    """Return a setting that turns bf16 off, unless the model was trained in bf16.

    The recorded dtype decides and not the config, because a CPU computes in fp32 whatever the flags say.
    """
    if checkpoint.training.get("dtype") == "bfloat16":
        return []
    return [Setting("common.bf16", False, checkpoint.source, optional=True)]
