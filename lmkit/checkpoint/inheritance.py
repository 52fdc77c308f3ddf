"""What a command takes from a checkpoint's config. The user's own settings rank above all of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fields import options_of
from lmkit.config.settings import Setting, last_value
from lmkit.registry import ARCHITECTURES, TASKS

_WHERE_THE_DATA_WAS = ("data", "data_path", "tokenizer")


def _keeps(section: str, checkpoint: Checkpoint, user: Sequence[Setting]) -> bool:
    return last_value(user, f"{section}._name") in (None, checkpoint.name(section))


def for_resuming(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """The architecture and the length of samples. A command that names another task or model is left as it is."""
    if not _keeps("task", checkpoint, user):
        return []
    model = checkpoint.settings("model") if _keeps("model", checkpoint, user) else []
    return [*checkpoint.settings("task", "_name", "tokens_per_sample"), *model, *_transform(checkpoint, user)]


def for_fine_tuning(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """The architecture and the length of samples. Longer samples than it knows raise its positions.

    The command's `--arch`, or its task's `pretrained_arch`, may switch on what the checkpoint has left unset and the
    weights allow, such as a window. It then brings its own length too.
    """
    model, task = checkpoint.settings("model"), checkpoint.settings("task", "_name", "tokens_per_sample")
    if _task_extends_model(checkpoint, user):
        model = [setting for setting in model if setting.name != "_name"]
    length, wanted = last_value(user, "task.tokens_per_sample"), _wanted_defaults(checkpoint, user)
    if converted := [s for s in model if (s.value is None or s.value is False) and wanted.get(s.name)]:
        model = [dataclasses.replace(s, value=wanted[s.name]) if s in converted else s for s in model]
        length = length or wanted.get("tokens_per_sample")
        task += [Setting("task.tokens_per_sample", length, checkpoint.source, optional=True)] * bool(length)
    positions = [setting for setting in model if "positions" in setting.name and type(setting.value) is int]
    if str(length).isdigit():
        model += [Setting(s.key, length, s.origin, optional=True) for s in positions if s.value < int(length)]
    return [*task, *model, *_transform(checkpoint, user)]


def _transform(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """Return the checkpoint's model transform, which its weights may need, unless the command names another."""
    return checkpoint.settings("model_transform") if _keeps("model_transform", checkpoint, user) else []


def _wanted_defaults(checkpoint: Checkpoint, user: Sequence[Setting]) -> dict[str, Any]:
    """By bare name, the length and the tunable model options that the command's choices preset."""
    task, arch, saved = last_value(user, "task._name"), last_value(user, "model._name"), checkpoint.name("model") or ""
    if saved not in ARCHITECTURES:
        return {}
    presets = [ARCHITECTURES[arch]] * (arch != saved) if arch in ARCHITECTURES else []
    if not arch and task in TASKS and (own := TASKS[task].target.pretrained_arch) in ARCHITECTURES:
        presets = [ARCHITECTURES[own]]
    tunable = {
        name for name, field in options_of(ARCHITECTURES[saved].options()).items() if field.metadata.get("tunable")
    }
    found = {key.rpartition(".")[2]: value for entry in presets for key, value in entry.defaults({}).items()}
    return {name: value for name, value in found.items() if name in {*tunable, "tokens_per_sample"}}


def _task_extends_model(checkpoint: Checkpoint, user: Sequence[Setting]) -> bool:
    """Whether the task's own model has all the options of the checkpoint's and more, and so takes its place."""
    task, saved = last_value(user, "task._name"), checkpoint.name("model")
    own = TASKS[task].defaults({}).get("arch") if task in TASKS else None
    if own not in ARCHITECTURES or saved not in ARCHITECTURES:
        return False
    return ARCHITECTURES[str(saved)].options() in ARCHITECTURES[str(own)].options().__mro__[1:]


def for_evaluation(checkpoint: Checkpoint, user: Sequence[Setting]) -> list[Setting]:
    """All that decides the figures, so that they equal those of the training's own validation."""
    batches = ("batch_size", "max_tokens", "batch_size_valid", "max_tokens_valid")
    typed = any(last_value(user, f"dataset.{name}") for name in (*batches, "max_sentences"))
    inherited = checkpoint.settings("model") + _transform(checkpoint, user) + _precision(checkpoint)
    inherited += checkpoint.settings("dataset", "fixed_validation_seed", *(() if typed else batches))
    if not _keeps("task", checkpoint, user):
        return [*inherited, *checkpoint.settings("task", "tokens_per_sample")]
    criterion = checkpoint.settings("criterion") if _keeps("criterion", checkpoint, user) else []
    task = [setting for setting in checkpoint.settings("task") if setting.name not in _WHERE_THE_DATA_WAS]
    return [*inherited, *task, *criterion]


def _precision(checkpoint: Checkpoint) -> list[Setting]:
    """Keep a GPU's default of bf16 only for a run that computed in it. Any other model is evaluated in fp32.

    The config does not tell, since a CPU computes in fp32 whatever the flags say.
    """
    if checkpoint.training.get("dtype") == "bfloat16":
        return []
    return [Setting("common.bf16", False, checkpoint.source, optional=True)]
