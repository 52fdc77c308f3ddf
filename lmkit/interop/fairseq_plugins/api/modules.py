"""The layers of `fairseq.modules` that the adapter provides, as thin wrappers around torch's."""

import functools

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def LayerNorm(
    normalized_shape: int, eps: float = 1e-5, elementwise_affine: bool = True, export: bool = False
) -> nn.Module:
    """Return a `torch.nn.LayerNorm`. `export` has no effect."""
    return nn.LayerNorm(normalized_shape, eps, elementwise_affine)


def gelu(x: Tensor) -> Tensor:
    """Apply the exact GELU."""
    return F.gelu(x)


class FairseqDropout(nn.Dropout):
    """torch's dropout, with fairseq's arguments."""

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        return F.dropout(x, self.p, self.training, inplace)


def checkpoint_wrapper(m: nn.Module, offload_to_cpu: bool = False) -> nn.Module:
    """Make the module recompute its activations in the backward pass, and return it. Nothing is offloaded."""
    m.forward = functools.partial(checkpoint, m.forward, use_reentrant=False)
    return m
