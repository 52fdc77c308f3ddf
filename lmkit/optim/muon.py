"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all else."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkit.config import option
from lmkit.optim.adamw import AdamWConfig, decay_groups
from lmkit.registry import register_optimizer

if TYPE_CHECKING:
    import torch


@dataclass
class MuonConfig(AdamWConfig):
    muon_momentum: float = option(0.95, "Nesterov momentum of the hidden matrices", min=0, max=1 - 1e-9)
    muon_scale: float = option(0.2, "the size of their steps at a rate of 1; 0.2 is like AdamW's", min=0)
    muon_steps: int = option(5, "Newton-Schulz iterations", min=1, max=100)


@register_optimizer("muon", dataclass=MuonConfig)
def muon(cfg: MuonConfig, module: "torch.nn.Module") -> "torch.optim.Optimizer":
    from lmkit.optim.orthogonal import MuonWithAdamW, hidden_matrices

    hidden = hidden_matrices(module)
    taken = set(hidden)
    others = [parameter for parameter in module.parameters() if parameter not in taken]
    own = {"momentum": cfg.muon_momentum, "scale": cfg.muon_scale, "iterations": cfg.muon_steps}
    groups = [*decay_groups(others, cfg.weight_decay), {"params": hidden, "weight_decay": cfg.weight_decay, **own}]
    return MuonWithAdamW(groups, betas=cfg.adam_betas, eps=cfg.adam_eps, fused=True)
