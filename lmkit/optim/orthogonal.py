"""The Muon optimizer.

`torch.optim.Muon` is not used: it computes in bfloat16, which most CPUs lack, and takes only unsharded matrices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.matmul import product
from lmkit.modules.block import Block
from lmkit.modules.lora import BASE, LORA_A, LORA_B

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients, which bring every singular value into [0.7, 1.2]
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


def orthogonalize(matrix: Tensor, iterations: int) -> Tensor:
    """Return approximately U V^T for a matrix whose SVD is U S V^T, by Newton-Schulz iteration."""
    a, b, c = _QUINTIC
    is_tall = matrix.size(0) > matrix.size(1)
    x = (matrix / matrix.norm().clamp(min=1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(iterations):
        gram = product(x.T, x) if is_tall else product(x, x.T)
        factor = product(gram * c, gram, out=gram * b, add=True)
        x = product(x if is_tall else factor, factor if is_tall else x, out=x * a, add=True)
    return x.to(matrix.dtype)


class MuonWithAdamW(torch.optim.AdamW):
    """Updates the last parameter group with Muon, and the other groups with AdamW.

    Muon's updates are scaled as in Liu et al. (2025), so that AdamW's learning rates suit them.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[-1]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            if not state:  # AdamW looks for `step` in every state that it loads
                state.update(step=torch.zeros((), device=weight.device), momentum=torch.zeros_like(weight))
            momentum = state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            nesterov = weight.grad.lerp(momentum, group["momentum"])
            update = _orthogonalize_maybe_sharded(nesterov, group["iterations"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] * group["scale"] * max(weight.shape) ** 0.5)
        self.param_groups.pop()
        try:
            return super().step(closure)
        finally:
            self.param_groups.append(group)


def _orthogonalize_maybe_sharded(matrix: Any, iterations: int) -> Tensor:
    """Orthogonalize a matrix. A sharded one is first gathered on every rank, and the result is sharded again."""
    if not hasattr(matrix, "full_tensor"):  # tests for a DTensor without importing its slow module
        return orthogonalize(matrix, iterations)
    from torch.distributed.tensor import distribute_tensor

    step = orthogonalize(matrix.full_tensor(), iterations)
    return distribute_tensor(step, matrix.device_mesh, matrix.placements, src_data_rank=None)
