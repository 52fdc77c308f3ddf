"""A model and its criterion as one module, which is what an optimizer or a wrapper for many devices gets."""

from typing import Any, Self

import torch
from torch import nn

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.weights import load_exactly
from lmkit.config import Config
from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import Batch
from lmkit.distributed.device import default_device
from lmkit.errors import UserError
from lmkit.metrics import Scores
from lmkit.models.inherited import assets_after_training
from lmkit.modules.allocation import limited_parameters, require_memory
from lmkit.registry import ARCHITECTURES, CRITERIONS, MODELS, TASKS
from lmkit.tasks.base import Task

_OPTIMIZER_COPIES = {"adam": 2, "adamw": 2, "muon": 1}  # the tensors of a parameter's size in its state, at least


def set_up_task(cfg: Config, checkpoint: Checkpoint | None, exactly: bool) -> Task:
    """The task on its data. `exactly`: the checkpoint's model is to be used with all its heads as they are."""
    kind = TASKS[cfg.names["task"]].target
    if checkpoint and checkpoint.knows_symbols:
        kind.offer_tokenizer(cfg.task, checkpoint.source)
    task: Task = kind.setup(cfg.task)
    if checkpoint:
        task.dictionary.adopt_specials(checkpoint.dictionary)
        task.adopt(checkpoint.assets, checkpoint.source, exactly)
        if _keeps_ids(checkpoint, task):
            task.assets |= assets_after_training(checkpoint.assets, task.dictionary)
    return task


def _keeps_ids(checkpoint: Checkpoint, task: Task) -> bool:
    """Whether the checkpoint's token ids mean the same in the task's data, whose dictionary may have grown."""
    saved = checkpoint.dictionary.symbols
    return not checkpoint.knows_symbols or task.dictionary.symbols[: len(saved)] == saved


def build_model(cfg: Config, task: Task) -> nn.Module:
    """The model, with initial weights that depend on `--seed` alone."""
    kind = MODELS[ARCHITECTURES[cfg.names["model"]].target].target
    with torch.random.fork_rng(devices=[]), limited_parameters():
        torch.default_generator.manual_seed(cfg.common.seed)
        model: nn.Module = task.build_model(lambda: getattr(kind, "build", kind)(cfg.model, task))
    _check_suits(cfg, task, "--arch", cfg.names["model"], model)
    limit = getattr(model, "max_positions", None)
    if limit and task.max_positions and task.max_positions > limit:
        raise UserError(
            f"The samples have up to {task.max_positions} tokens, and the model takes at most {limit}. "
            "Lower --tokens-per-sample, or raise the model's positions."
        )
    return model


class Objective(nn.Module):
    def __init__(self, model: nn.Module, criterion: Criterion, task: Task | None = None) -> None:
        super().__init__()
        self.model, self.criterion, self._task = model, criterion, task

    @property
    def max_positions(self) -> int | None:
        return getattr(self.model, "max_positions", None)

    @classmethod
    def build(cls, cfg: Config, task: Task) -> Self:
        model = build_model(cfg, task)
        if "optimizer" in cfg.names:
            _check_training_fits(cfg, model)
        return cls.around(model, cfg, task)

    @classmethod
    def around(cls, model: nn.Module, cfg: Config, task: Task) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(cfg.common.seed + 1)
            criterion = CRITERIONS[cfg.names["criterion"]].target(cfg.criterion, task)
        _check_suits(cfg, task, "--criterion", cfg.names["criterion"], criterion)
        return cls(model, criterion, task)

    def load(self, checkpoint: Checkpoint, cfg: Config) -> None:
        load_exactly(self.model, checkpoint.model, checkpoint.source)
        self.load_criterion(checkpoint, cfg)

    def load_criterion(self, checkpoint: Checkpoint, cfg: Config) -> None:
        if checkpoint.name("criterion") == cfg.names["criterion"]:
            load_exactly(self.criterion, checkpoint.criterion, checkpoint.source)

    def begin_update(self, updates: int) -> None:
        """Tell the parts that want to know how many updates have been made."""
        self.train()
        for part in (self.model, self.criterion, self._task):
            getattr(part, "begin_update", lambda _: None)(updates)

    def forward(self, batch: Batch) -> Scores:
        scores = (
            self._task.score(self.criterion, self.model, batch) if self._task else self.criterion(self.model, batch)
        )
        if not isinstance(scores, Scores) or not scores.losses:
            raise UserError(
                f"{type(self.criterion).__name__}.forward must return a loss, as in "
                'lmkit.Scores({"loss": lmkit.Mean(summed_loss, count)}).'
            )
        return scores


def _check_training_fits(cfg: Config, model: nn.Module) -> None:
    """Refuse a run on the CPU whose gradients and optimizer state would not fit beside the weights."""
    if default_device(cfg.common.cpu).type != "cpu" or cfg.distributed_training.is_sharded:
        return
    trained = [each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    copies = 1 + _OPTIMIZER_COPIES.get(cfg.names["optimizer"], 0)
    require_memory(copies * sum(each.nbytes for each in trained), "The model's gradients and optimizer state")


def _check_suits(cfg: Config, task: Task, flag: str, name: str, part: Any) -> None:
    kind = getattr(part, "objective", None)
    if kind and task.objective and kind != task.objective:
        raise UserError(
            f"{flag} {name} is for {kind} language modelling, and --task {cfg.names['task']} is "
            f"{task.objective}: its loss would mean nothing. Leave out {flag}, or choose another."
        )
