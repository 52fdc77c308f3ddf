"""`--optimizer adamw`, the default: torch's fused AdamW, with weight decay on matrices only."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkit.config import option
from lmkit.registry import register_optimizer

if TYPE_CHECKING:
    import torch


@dataclass
class AdamWConfig:
    """The options of `--optimizer adamw`."""

    adam_betas: tuple[float, float] = option(
        (0.9, 0.98), "Adam's beta1 and beta2, the decay rates of its two moment estimates", min=0, max=1 - 1e-9
    )
    adam_eps: float = option(1e-8, "Adam's epsilon, which is added to the denominator for numerical stability", min=0)
    weight_decay: float = option(
        0.01, "the decoupled weight decay; biases and normalisation weights are exempt", min=0, aliases=("wd",)
    )


@register_optimizer("adamw", dataclass=AdamWConfig)
def adamw(cfg: AdamWConfig, module: "torch.nn.Module") -> "torch.optim.Optimizer":
    """Return a fused AdamW for the module's trainable parameters."""
    import torch

    groups = decay_groups(module.parameters(), cfg.weight_decay)
    return torch.optim.AdamW(groups, betas=cfg.adam_betas, eps=cfg.adam_eps, fused=True)


def decay_groups(parameters: Iterable["torch.Tensor"], decay: float) -> list[dict[str, Any]]:
    """Return two parameter groups: the trainable matrices with weight `decay`, and the trainable vectors without."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
