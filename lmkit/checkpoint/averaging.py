"""Averaging the weights of several checkpoints of one model."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.own_checkpoints import EPOCH_NAME, UPDATE_NAME
from lmkit.checkpoint.provenance import require_same_provider
from lmkit.config.fields import flag_of, options_of
from lmkit.errors import UserError
from lmkit.models.inherited import GENERATION_CONFIG, HUGGINGFACE_ORIGIN
from lmkit.registry import ARCHITECTURES, model_of

_RECORD = "average"  # the config section in which an average lists its sources


def average(sources: Sequence[str], open_model: Callable[[str], Checkpoint]) -> Checkpoint:
    """Return the last of the checkpoints, with the mean of all their weights and without its training state.

    Only one of the others is open at a time, so the memory does not grow with their number. Tensors of whole numbers,
    such as counters, are the last checkpoint's. LoRA's adapters must have been merged, since the mean of their products
    is not the product of their means.

    Args:
        sources: The paths or names of the models.
        open_model: The function that reads one of them.
    """
    last = dataclasses.replace(open_model(sources[-1]), training={}, shards=None, unmerged=None)
    sums = {name: weight.to(torch.float64, copy=True) for name, weight in last.model.items() if _is_real(weight)}
    for source in sources[:-1]:
        _add(open_model(source), last, sums)
    means = {name: sums.pop(name).div_(len(sources)).to(last.model[name].dtype) for name in list(sums)}
    config = last.config | {_RECORD: {"sources": list(sources)}}
    return dataclasses.replace(last, model=last.model | means, config=config)


def is_average(checkpoint: Checkpoint) -> bool:
    """Return whether `average` made this checkpoint."""
    return _RECORD in checkpoint.config


def _is_real(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point()


def _add(checkpoint: Checkpoint, last: Checkpoint, sums: dict[str, Tensor]) -> None:
    if difference := _difference(checkpoint, last):
        raise UserError(
            f"{checkpoint.source} cannot be averaged with {last.source}: {difference}. "
            "Average checkpoints of one model, trained on one data folder."
        )
    for name, total in sums.items():
        total += checkpoint.model[name]


def _difference(other: Checkpoint, last: Checkpoint) -> str | None:
    """Describe the first reason why the weights of two checkpoints do not mean the same, or return None."""
    if difference := other.dictionary.difference(last.dictionary):
        return f"their dictionaries differ: {difference}"
    if difference := _architecture_difference(other, last):
        return f"their architectures differ: {difference}"
    for name in sorted(other.assets.keys() & last.assets.keys() - {GENERATION_CONFIG, HUGGINGFACE_ORIGIN}):
        if other.assets[name] != last.assets[name]:
            return f"their {name} differs"
    if unpaired := other.model.keys() ^ last.model.keys():
        return f"only one has the weight {min(unpaired)}"
    for name, weight in last.model.items():
        if _is_real(weight) and weight.shape != other.model[name].shape:
            return f"the shape of {name} is {list(other.model[name].shape)} there and {list(weight.shape)} here"
    return None


def _architecture_difference(other: Checkpoint, last: Checkpoint) -> str | None:
    """Describe a model option that differs, unless it is one such as dropout, which leaves the weights' meaning."""
    for checkpoint in (other, last):
        require_same_provider(checkpoint, "model")
    there, here = other.config["model"], last.config["model"]
    if model_of(there["_name"]) is not model_of(here["_name"]):
        return f"--arch is {there['_name']} there and {here['_name']} here"
    for name, field in options_of(ARCHITECTURES[here["_name"]].options()).items():
        if name in there and name in here and there[name] != here[name] and not field.metadata.get("tunable"):
            return f"{flag_of(name)} is {there[name]} there and {here[name]} here"
    return None


def last_checkpoints(folder: Path, count: int, kind: Literal["epoch", "update"]) -> list[Path]:
    """Return the last `count` checkpoints that a run saved after an epoch, or after a number of updates, in order."""
    flag = f"--num-{kind}-checkpoints"
    if not folder.is_dir():
        raise UserError(f"{flag} takes its checkpoints from a save folder, and {folder} is not a folder.")
    patterns = {"epoch": EPOCH_NAME, "update": UPDATE_NAME}
    found = {
        name: sorted((int(match[1]), path) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))
        for name, pattern in patterns.items()
    }
    if len(found[kind]) < count:
        raise UserError(
            f"{flag} is {count}, but {folder} has {len(found['epoch'])} epoch checkpoints (checkpointN.pt) and "
            f"{len(found['update'])} update checkpoints (checkpoint_E_N.pt). Ask for fewer, or keep more when "
            "training, with --keep-last-epochs, or --save-interval-updates and --keep-interval-updates."
        )
    return [path for _, path in found[kind][-count:]]
