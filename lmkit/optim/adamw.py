"""Fused AdamW, the default. It decays matrices only: not biases, and not the norms' gains."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkit.config import option
from lmkit.registry import register_optimizer

if TYPE_CHECKING:
    import torch


@dataclass
class AdamWConfig:
    adam_betas: tuple[float, float] = option((0.9, 0.98), "the decay of the two moments", min=0, max=1 - 1e-9)
    adam_eps: float = option(1e-8, "added to the root of the second moment", min=0)
    weight_decay: float = option(0.01, "decoupled weight decay", min=0, aliases=("wd",))


@register_optimizer("adamw", dataclass=AdamWConfig)
def adamw(cfg: AdamWConfig, module: "torch.nn.Module") -> "torch.optim.Optimizer":
    import torch

    groups = decay_groups(module.parameters(), cfg.weight_decay)
    return torch.optim.AdamW(groups, betas=cfg.adam_betas, eps=cfg.adam_eps, fused=True)


def decay_groups(parameters: Iterable["torch.Tensor"], decay: float) -> list[dict[str, Any]]:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
