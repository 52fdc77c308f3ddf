"""Muon's step for weight matrices: the plain version, and a CPU kernel that takes all small matrices in one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmkit.kernels import native
from lmkit.kernels.matmul import product

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients, which bring every singular value into [0.7, 1.2]
_LARGEST_FOR_ONE_THREAD = 1 << 19  # elements; the products of a larger matrix are worth sharing among threads


class MuonStep(NamedTuple):
    """The hyperparameters of one step of Muon."""

    rate: float  # the root mean square of the change, if the orthogonalization were exact
    decay: float  # the share of each weight that weight decay takes away
    momentum: float
    iterations: int


def muon_step(weights: Sequence[Tensor], momenta: Sequence[Tensor], step: MuonStep) -> None:
    """Update each weight, which must have a gradient, and its momentum in place. Call it with gradients off."""
    small = []
    for weight, momentum in zip(weights, momenta, strict=True):
        assert weight.grad is not None
        tensors = (weight, momentum, weight.grad)
        is_dense = not _is_sharded(weight) and all(each.is_contiguous() for each in tensors)
        if is_dense and native.applies(weight) and weight.numel() <= _LARGEST_FOR_ONE_THREAD:
            small.append(tensors)
        else:
            plain_muon_step(*tensors, step)
    if small:
        small.sort(key=lambda tensors: -tensors[0].numel())  # so that the threads end together
        native.call("muon", small, _QUINTIC, *step)
        torch.autograd.graph.increment_version([weight for weight, _, _ in small])


def plain_muon_step(weight: Tensor, momentum: Tensor, grad: Tensor, step: MuonStep) -> None:
    """The reference implementation of `muon_step` for one matrix, which also serves GPUs and sharded weights."""
    nesterov = grad.lerp(momentum.lerp_(grad, 1 - step.momentum), step.momentum)
    change = _orthogonalize_maybe_sharded(nesterov, step.iterations)
    weight.mul_(1 - step.decay).sub_(change, alpha=step.rate * max(weight.shape) ** 0.5)


def _is_sharded(matrix: Tensor) -> bool:
    return hasattr(matrix, "full_tensor")  # tests for a DTensor without importing its slow module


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


def _orthogonalize_maybe_sharded(matrix: Any, iterations: int) -> Tensor:
    """Orthogonalize a matrix. A sharded one is first gathered on every rank, and the result is sharded again."""
    if not _is_sharded(matrix):
        return orthogonalize(matrix, iterations)
    from torch.distributed.tensor import distribute_tensor

    step = orthogonalize(matrix.full_tensor(), iterations)
    return distribute_tensor(step, matrix.device_mesh, matrix.placements, src_data_rank=None)
