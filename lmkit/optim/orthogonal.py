"""The Muon optimizer.

`torch.optim.Muon` is not used: it computes in bfloat16, which most CPUs lack, and takes only unsharded matrices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.muon import MuonStep, muon_step
from lmkit.modules.block import Block
from lmkit.modules.lora import BASE, LORA_A, LORA_B

_NARROWEST = 8  # a matrix with fewer rows or columns is left to AdamW


def hidden_matrices(module: nn.Module) -> list[Tensor]:
    """Return the weights that Muon updates: those of the transformer blocks' linear layers, or their adapters.

    In a model without lmkit's blocks, they are those of all linear layers whose output is not the size of a vocabulary.
    """
    blocks: list[nn.Module] = [part for part in module.modules() if isinstance(part, Block)]
    layers = [part for parent in blocks or [module] for part in parent.modules() if isinstance(part, nn.Linear)]
    if not blocks:
        vocabulary_sizes = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)}
        layers = [layer for layer in layers if layer.out_features not in vocabulary_sizes]
    weights = dict.fromkeys(weight for layer in layers for weight in _matrices_of(layer))  # a shared one is listed once
    return [weight for weight in weights if weight.requires_grad and min(weight.shape) >= _NARROWEST]


def _matrices_of(layer: nn.Linear) -> list[Tensor]:
    if not hasattr(layer, f"weight{BASE}"):
        return [layer.weight]
    return [weight for name, weight in layer.named_parameters() if name.endswith((LORA_A, LORA_B))]


class MuonWithAdamW(torch.optim.AdamW):
    """Updates the last parameter group with Muon, and the other groups with AdamW.

    Muon's updates are scaled as in Liu et al. (2025), so that AdamW's learning rates suit them.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[-1]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if not self.state[weight]:  # AdamW looks for `step` in every state that it loads
                self.state[weight].update(step=torch.zeros((), device=weight.device), momentum=torch.zeros_like(weight))
        rate, decay = group["lr"] * group["scale"], group["lr"] * group["weight_decay"]
        step = MuonStep(rate, decay, group["momentum"], group["iterations"])
        muon_step(weights, [self.state[weight]["momentum"] for weight in weights], step)
        self.param_groups.pop()
        try:
            return super().step(closure)
        finally:
            self.param_groups.append(group)
