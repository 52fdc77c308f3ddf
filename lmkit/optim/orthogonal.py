"""Muon's step. torch's own iterates in bfloat16, which most CPUs lack, and takes no sharded or other parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.matmul import product
from lmkit.modules.block import Block

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's: it drives every singular value to between 0.7 and 1.2
_NARROWEST = 8


def hidden_matrices(module: nn.Module) -> list[Tensor]:
    """The linear layers of the blocks. In a model without blocks, those that are no output layer by their shape."""
    blocks: list[nn.Module] = [part for part in module.modules() if isinstance(part, Block)]
    symbols = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding) and not blocks}
    layers = (part for home in blocks or [module] for part in home.modules() if isinstance(part, nn.Linear))
    inner = (layer.weight for layer in layers if layer.out_features not in symbols)
    return list(dict.fromkeys(w for w in inner if w.requires_grad and min(w.shape) >= _NARROWEST))


def orthogonalize(matrix: Tensor, iterations: int) -> Tensor:
    """Nearly U V' of the matrix U S V', by Newton-Schulz iteration."""
    a, b, c = _QUINTIC
    is_tall = matrix.size(0) > matrix.size(1)
    x = (matrix / matrix.norm().clamp(min=1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(iterations):
        gram = product(x.T, x) if is_tall else product(x, x.T)
        factor = product(gram * c, gram, out=gram * b, add=True)
        x = product(x if is_tall else factor, factor if is_tall else x, out=x * a, add=True)
    return x.to(matrix.dtype)


class MuonWithAdamW(torch.optim.AdamW):
    """The last group is Muon's. Its steps are scaled as in Liu et al. (2025), so that AdamW's rates suit it."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[-1]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            if not state:  # AdamW looks for `step` in every state that it loads
                state.update(step=torch.zeros((), device=weight.device), momentum=torch.zeros_like(weight))
            ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - group["momentum"]), group["momentum"])
            size = group["lr"] * group["scale"] * max(weight.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(_whole(ahead, group["iterations"]), alpha=size)
        self.param_groups.pop()
        try:
            return super().step(closure)
        finally:
            self.param_groups.append(group)


def _whole(matrix: Any, iterations: int) -> Tensor:
    """`orthogonalize`, for which every rank needs all of a sharded matrix."""
    if not hasattr(matrix, "full_tensor"):  # it is no DTensor, whose module takes long to import
        return orthogonalize(matrix, iterations)
    from torch.distributed.tensor import distribute_tensor

    step = orthogonalize(matrix.full_tensor(), iterations)
    return distribute_tensor(step, matrix.device_mesh, matrix.placements, src_data_rank=None)
