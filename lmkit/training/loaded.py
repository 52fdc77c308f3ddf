"""A checkpoint made into a task and a model again, without any data."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from torch import nn

from lmkit.checkpoint.compatibility import check_architecture
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.inheritance import for_evaluation
from lmkit.config import Config
from lmkit.config.resolve import EVALUATION, resolve
from lmkit.config.settings import Setting
from lmkit.models.heads import Heads
from lmkit.registry import TASKS
from lmkit.tasks.base import Task
from lmkit.training.setup import load_and_transform, new_model


@dataclasses.dataclass
class LoadedModel:
    """A checkpoint's model, built, with its task."""

    checkpoint: Checkpoint
    cfg: Config
    task: Task
    model: nn.Module  # in evaluation mode, with all the heads that the checkpoint has

    @classmethod
    def of(cls, checkpoint: Checkpoint, user: Sequence[Setting] = ()) -> Self:
        cfg = resolve(EVALUATION, user, for_evaluation(checkpoint, user)).config()
        check_architecture(checkpoint, cfg)
        task = TASKS[cfg.names["task"]].target(cfg.task, checkpoint.tokenizer(), checkpoint.assets)
        found = checkpoint.heads or Heads.of(checkpoint.model)  # a model may also point at spans in a way of its own
        task.heads = dataclasses.replace(found, token_classes=found.token_classes or task.heads.token_classes)
        model = new_model(cfg, task)
        named = getattr(model, "heads", None)
        if isinstance(named, nn.ModuleDict) and checkpoint.heads and cfg.names["task"] == checkpoint.name("task"):
            for name in set(named) - set(checkpoint.heads.named):  # an export left it out, as only training needs it
                del named[name]
        load_and_transform(model, cfg, task, checkpoint, exactly=True)
        return cls(checkpoint, cfg, task, model.eval())
