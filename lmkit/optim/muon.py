"""`--optimizer muon`: Muon (Jordan et al., 2024) for the hidden layers' weight matrices, and AdamW for the rest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkit.config import option
from lmkit.optim.adamw import AdamWConfig, decay_groups
from lmkit.registry import register_optimizer

if TYPE_CHECKING:
    import torch


@dataclass
class MuonConfig(AdamWConfig):
    """The options of `--optimizer muon`. Those of AdamW apply to the parameters that Muon does not update."""

    muon_momentum: float = option(0.95, "the Nesterov momentum of Muon", min=0, max=1 - 1e-9)
    muon_scale: float = option(
        0.2, "the root mean square of a Muon update, as a multiple of the learning rate; 0.2 matches AdamW", min=0
    )
    muon_steps: int = option(
        5, "the number of Newton-Schulz iterations that orthogonalise each Muon update", min=1, max=100
    )
    adam_lr_scale: float = option(
        1.0, "the learning rate of the embeddings, heads and other parameters with AdamW, as a multiple of --lr", min=0
    )


@register_optimizer("muon", dataclass=MuonConfig)
def muon(cfg: MuonConfig, module: "torch.nn.Module") -> "torch.optim.Optimizer":
    """Return an optimizer that updates the hidden weight matrices with Muon, and the other parameters with AdamW."""
    from lmkit.optim.orthogonal import MuonWithAdamW, hidden_matrices

    hidden = hidden_matrices(module)
    taken = set(hidden)
    others = [parameter for parameter in module.parameters() if parameter not in taken]
    muon_options = {"momentum": cfg.muon_momentum, "scale": cfg.muon_scale, "iterations": cfg.muon_steps}
    groups = [
        *(group | {"lr_scale": cfg.adam_lr_scale} for group in decay_groups(others, cfg.weight_decay)),
        {"params": hidden, "weight_decay": cfg.weight_decay, **muon_options},
    ]
    return MuonWithAdamW(groups, betas=cfg.adam_betas, eps=cfg.adam_eps, fused=True)
