"""Giving random values to weights that start at zero, since a check cannot see a fault in the layers behind them."""

from typing import Any

import torch
from torch import nn

from lmkit.config import Config
from lmkit.tasks.base import Task
from lmkit.training import launch

_LARGEST_STD = 0.1


@torch.no_grad()
def fill_zeros(module: nn.Module) -> None:
    """Replace each zero among the module's weights with a random value, which is the same in every call.

    Zeros that training would not change are kept: those of frozen parameters, and an embedding's `padding_idx` row.
    """
    generator = torch.Generator().manual_seed(0)
    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    padding_rows = {layer.weight: layer.padding_idx for layer in embeddings if layer.padding_idx is not None}
    for parameter in module.parameters():
        if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
            continue
        is_zero = parameter == 0
        if parameter in padding_rows:
            is_zero[padding_rows[parameter]] = False
        if count := int(is_zero.sum()):
            fan_in = parameter.shape[1:].numel()
            values = torch.randn(count, generator=generator) * min(fan_in**-0.5, _LARGEST_STD)
            parameter.masked_scatter_(is_zero, values.to(parameter))


def fill_zeros_in_trainings() -> None:
    """Make each new training of this process start with `fill_zeros`. Only the checks' own processes call it."""
    starting_objective = launch.starting_objective

    def with_zeros_filled(cfg: Config, task: Task, origin: launch.Origin) -> Any:
        objective = starting_objective(cfg, task, origin)
        if not origin.resumed and not cfg.distributed_training.is_sharded:  # a sharded model has no values yet
            fill_zeros(objective)
        return objective

    launch.starting_objective = with_zeros_filled
