"""Dropout whose mask is a hash of (token key, site, column). It is never stored, and batching cannot change it."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.padding import Padding

_LOW_BITS = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9


class DropoutState(NamedTuple):
    """The probability and the random keys of one dropout layer, for one forward pass."""

    p: float
    keys: np.ndarray  # [rows] uint32, from (seed, update, sample, position)
    site: int  # the number of this dropout layer in the model

    @property
    def threshold(self) -> int:
        """The dropout probability scaled to 2^32. An element is kept if its random 32-bit hash is at least this."""
        return min(int(self.p * 2**32), _LOW_BITS)

    @property
    def scale(self) -> float:
        """The factor for the elements that are kept."""
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def for_kernel(self) -> tuple[np.ndarray, int, int, float]:
        """Return the arguments that the C kernels take."""
        return self.keys, self.site, self.threshold, self.scale


def _subkey(key: Tensor, counter: Tensor | int) -> Tensor:
    x = (key + counter * _GOLDEN) & _LOW_BITS
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW_BITS
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW_BITS
    return x ^ (x >> 16)


def keep_mask(state: DropoutState, *shape: int) -> Tensor:
    """Return a boolean [len(state.keys), *shape] tensor that is true for the elements that dropout keeps."""
    key = _subkey(torch.from_numpy(state.keys.astype(np.int64)), state.site)
    for size in shape:
        key = _subkey(key.unsqueeze(-1), torch.arange(size))
    return key >= state.threshold


def plain_dropout_add(x: Tensor, residual: Tensor | None, state: DropoutState) -> Tensor:
    """The reference implementation of `dropout_add`."""
    x = x * keep_mask(state, x.size(1)) * state.scale
    return x if residual is None else x + residual


class _NativeDropoutAdd(native.Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, state: DropoutState) -> Tensor:
        ctx.state = state
        out = x.new_empty(x.shape)
        native.call("dropout_add", x, residual, out, state.for_kernel())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_x = grad.new_empty(grad.shape)
        native.call("dropout_add", grad, None, grad_x, ctx.state.for_kernel())
        return grad_x, grad if ctx.needs_input_grad[1] else None, None


def dropout_add(x: Tensor, residual: Tensor | None, state: DropoutState | None) -> Tensor:
    """Return `dropout(x) + residual` for [rows, width]. A `state` or `residual` of None leaves that step out."""
    if state is not None:
        if native.applies(x):
            return _NativeDropoutAdd.run(x, residual, state)
        if x.is_cpu and not torch.compiler.is_compiling():
            return plain_dropout_add(x, residual, state)
        x = F.dropout(x, state.p)  # an accelerator's own generator, seeded for each batch, is far faster
    return x if residual is None else x + residual


def drop_attention_weights(weights: Tensor, state: DropoutState, padding: Padding) -> Tensor:
    """Apply dropout to [sequences, heads, queries, keys]. On a CPU, the mask is the one that `attend` uses."""
    if not weights.is_cpu:
        return F.dropout(weights, state.p)
    token_keys = padding.pad(_subkey(torch.from_numpy(state.keys.astype(np.int64)), state.site))
    # Hashing `key + head * _GOLDEN` with the site 0 is the same as hashing `key` with the head.
    row_keys = token_keys[:, None] + torch.arange(weights.size(1))[:, None] * _GOLDEN
    by_row = DropoutState(state.p, row_keys.numpy().astype(np.uint32).ravel(), site=0)
    return dropout_add(weights.flatten(0, 2), None, by_row).view_as(weights)
