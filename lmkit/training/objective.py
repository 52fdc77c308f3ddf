"""A model and its criterion as one module, which is what an optimizer or a wrapper for many devices gets."""

from typing import Any, Self

import torch
from torch import nn

from lmkit.config import Config
from lmkit.criterions.base import Criterion
from lmkit.data.dataset import Batch
from lmkit.errors import UserError
from lmkit.metrics import Scores
from lmkit.registry import ARCHITECTURES, CRITERIONS, MODELS
from lmkit.tasks.base import Task


def build_model(cfg: Config, task: Task) -> nn.Module:
    """The model, with initial weights that depend on `--seed` alone."""
    kind = MODELS[ARCHITECTURES[cfg.names["model"]].target].target
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.common.seed)
        model: nn.Module = getattr(kind, "build", kind)(cfg.model, task)
    _check_suits(cfg, task, "--arch", cfg.names["model"], model)
    limit = getattr(model, "max_positions", None)
    if limit and task.max_positions and task.max_positions > limit:
        raise UserError(
            f"The samples have up to {task.max_positions} tokens, and the model takes at most {limit}. "
            "Lower --tokens-per-sample, or raise the model's positions."
        )
    return model


class Objective(nn.Module):
    def __init__(self, model: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    @property
    def max_positions(self) -> int | None:
        return getattr(self.model, "max_positions", None)

    @classmethod
    def build(cls, cfg: Config, task: Task) -> Self:
        model = build_model(cfg, task)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(cfg.common.seed + 1)
            criterion = CRITERIONS[cfg.names["criterion"]].target(cfg.criterion, task)
        _check_suits(cfg, task, "--criterion", cfg.names["criterion"], criterion)
        return cls(model, criterion)

    def forward(self, batch: Batch) -> Scores:
        scores = self.criterion(self.model, batch)
        if not isinstance(scores, Scores) or not scores.losses:
            raise UserError(
                f"{type(self.criterion).__name__}.forward must return a loss, as in "
                'lmkit.Scores({"loss": lmkit.Mean(summed_loss, count)}).'
            )
        return scores


def _check_suits(cfg: Config, task: Task, flag: str, name: str, part: Any) -> None:
    kind = getattr(part, "objective", None)
    if kind and task.objective and kind != task.objective:
        raise UserError(
            f"{flag} {name} is for {kind} language modelling, and --task {cfg.names['task']} is "
            f"{task.objective}: its loss would mean nothing. Leave out {flag}, or choose another."
        )
