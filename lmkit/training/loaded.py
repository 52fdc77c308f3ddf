"""Rebuilding a task and a model from a checkpoint, without any data."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from torch import nn

from lmkit.checkpoint.compatibility import check_architecture
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.inheritance import for_evaluation
from lmkit.checkpoint.merging import merged
from lmkit.config import Config
from lmkit.config.resolve import EVALUATION, resolve
from lmkit.config.settings import Setting
from lmkit.models.heads import Heads, named_heads
from lmkit.registry import CRITERIONS, TASKS
from lmkit.tasks.base import Task
from lmkit.training.setup import load_and_transform, new_model


@dataclasses.dataclass
class LoadedModel:
    """A model that has been built from a checkpoint, with its task.

    Attributes:
        checkpoint: The checkpoint that it came from.
        cfg: The options that it was built with.
        task: The task, which has the tokenizer and no data.
        model: The model, in evaluation mode, with all the heads that the checkpoint has.
    """

    checkpoint: Checkpoint
    cfg: Config
    task: Task
    model: nn.Module

    @classmethod
    def of(cls, checkpoint: Checkpoint, user: Sequence[Setting] = ()) -> Self:
        """Build the checkpoint's task and model, and load the weights. `user` holds options that override its own."""
        checkpoint = merged(checkpoint)
        cfg = resolve(EVALUATION, user, for_evaluation(checkpoint, user)).config()
        check_architecture(checkpoint, cfg)
        task = TASKS[cfg.names["task"]].target(cfg.task, checkpoint.tokenizer(), checkpoint.assets)
        if isinstance(task.heads, Heads):
            task.heads = _saved_heads(checkpoint, task.heads)
        model = new_model(cfg, task)
        if checkpoint.heads is not None and cfg.names["task"] == checkpoint.name("task"):
            _remove_unsaved_heads(model, checkpoint.heads)
        load_and_transform(model, cfg, task, checkpoint, exactly=True)
        return cls(checkpoint, cfg, task, model.eval())


def without_unknown_criterion(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint, without its criterion if that comes from a plugin which has not been imported.

    This lets a command that computes no loss open the model without the plugin.
    """
    if checkpoint.name("criterion") in CRITERIONS:
        return checkpoint
    config = {section: options for section, options in checkpoint.config.items() if section != "criterion"}
    return dataclasses.replace(checkpoint, config=config, criterion={})


def _saved_heads(checkpoint: Checkpoint, wanted: Heads) -> Heads:
    """Return the heads that the checkpoint records, or for an older one, those that it has weights for."""
    found = checkpoint.heads or Heads.of(checkpoint.model)
    token_classes = found.token_classes or wanted.token_classes  # a plugin's model may have a span head of its own
    span = wanted.span if found.span is None else found.span
    return dataclasses.replace(found, token_classes=token_classes, span=span)


def _remove_unsaved_heads(model: nn.Module, saved: Heads) -> None:
    """Remove from `model.heads` the output layers that the checkpoint lacks. `saved` lists those that it has.

    ELECTRA's generator is such a layer after an export and an import.
    """
    heads = dict(model.named_children()).get("heads")
    if isinstance(heads, nn.ModuleDict):
        for name in named_heads(model.state_dict()):
            if name not in saved.named:
                del heads[name]
