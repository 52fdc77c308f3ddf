"""Attention from packed targets to packed sources: the plain version, the CPU kernel, and the two for GPUs."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.attention.mask import AttentionMask
from lmkit.kernels.attention.padded import torch_attention
from lmkit.kernels.dropout import DropoutState, keep_mask
from lmkit.kernels.hardware import HALF_PRECISIONS, cuda_generation
from lmkit.kernels.padding import Padding
from lmkit.kernels.transfer import to_device


class CrossMask(NamedTuple):
    """Which packed queries attend to which packed keys. Each query of a pair sees all keys of that pair."""

    query_offsets: np.ndarray  # [pairs + 1]: pair p has the queries from query_offsets[p] to query_offsets[p + 1]
    key_offsets: np.ndarray  # [pairs + 1], likewise. A pair may have no queries, but one with queries needs a key.
    heads: int


def cross_attend(q: Tensor, kv: Tensor, mask: CrossMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute cross-attention with the fastest kernel that suits the device.

    Args:
        q: [target tokens, heads * dim], the queries.
        kv: [source tokens, 2 * heads * dim], each source token's keys and then its values.
        mask: Which keys each query attends to.
        dropout: The dropout of the attention weights.

    Returns:
        [target tokens, heads * dim].
    """
    if native.applies(q):
        return _NativeCrossAttend.run(q, kv, mask, dropout)
    if q.is_cpu:
        return plain_cross_attend(q, kv, mask, dropout)
    dim = q.size(1) // mask.heads
    fits_flash = q.dtype in HALF_PRECISIONS and dim % 8 == 0 and dim <= 128 and cuda_generation(q.device) >= 8
    return (flash_cross_attend if fits_flash else padded_cross_attend)(q, kv, mask, dropout)


def attend_globally(q: Tensor, kv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute the attention of the global tokens to their whole sequence.

    `q`, `dropout` and the result have a row for each global token. `kv` has a row for every token.
    """
    query_offsets = np.concatenate([[0], np.cumsum(mask.shared_keys)])
    return cross_attend(q, kv, CrossMask(query_offsets, mask.offsets, mask.heads), dropout)


def plain_cross_attend(q: Tensor, kv: Tensor, mask: CrossMask, dropout: DropoutState | None = None) -> Tensor:
    """The reference implementation of `cross_attend`, which the fast kernels are tested against."""
    results = []
    query_ranges, key_ranges = (itertools.pairwise(each.tolist()) for each in (mask.query_offsets, mask.key_offsets))
    for (start, end), (first_key, key_end) in zip(query_ranges, key_ranges, strict=True):
        if start == end:
            continue
        queries = q[start:end].unflatten(1, (mask.heads, -1)).transpose(0, 1)
        keys, values = kv[first_key:key_end].unflatten(1, (2, mask.heads, -1)).permute(1, 2, 0, 3)
        weights = (queries @ keys.mT / queries.size(-1) ** 0.5).softmax(-1)  # [heads, queries, keys]
        if dropout is not None:
            keep = keep_mask(dropout._replace(keys=dropout.keys[start:end]), mask.heads, key_end - first_key)
            weights = weights * keep.transpose(0, 1) * dropout.scale
        results.append((weights.to(values.dtype) @ values).transpose(0, 1).flatten(1))
    return torch.cat(results)


def flash_cross_attend(q: Tensor, kv: Tensor, mask: CrossMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute `cross_attend` with flash attention, which takes the packed rows as they are."""
    keys, values = kv.unflatten(1, (2, mask.heads, -1)).unbind(1)
    both = (mask.query_offsets, mask.key_offsets)
    offsets = [to_device(each.astype(np.int32), q.device) for each in both]
    longest = [int(np.diff(each).max()) for each in both]
    options = (*offsets, *longest, dropout.p if dropout else 0.0, False, False)
    out: Tensor = torch.ops.aten._flash_attention_forward(q.unflatten(1, (mask.heads, -1)), keys, values, *options)[0]
    return out.flatten(1)


def padded_cross_attend(q: Tensor, kv: Tensor, mask: CrossMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute `cross_attend` with torch's fused attention. The pairs are padded for this one step."""
    query_padding, key_padding = (Padding(np.diff(each), q.device) for each in (mask.query_offsets, mask.key_offsets))
    queries = query_padding.pad(q).unflatten(2, (mask.heads, -1)).transpose(1, 2)
    keys, values = (x.transpose(1, 2) for x in key_padding.pad(kv).unflatten(2, (2, mask.heads, -1)).unbind(2))
    visible = key_padding.is_real[:, None, None] if key_padding.is_needed else None
    return query_padding.pack_heads(torch_attention(queries, keys, values, visible, dropout.p if dropout else 0.0))


class _NativeCrossAttend(native.Kernel):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, mask: CrossMask, dropout: DropoutState | None) -> Tensor:
        ctx.options = (*mask, dropout.for_kernel() if dropout else None)
        out, log_sums = q.new_empty(q.shape), q.new_empty(len(q), mask.heads)
        native.call("cross_attention", q, kv, out, log_sums, None, None, None, *ctx.options)
        ctx.save_for_backward(q, kv, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        q, kv, out, log_sums = ctx.saved_tensors
        grad_q, grad_kv = q.new_empty(q.shape), kv.new_empty(kv.shape)
        native.call("cross_attention", q, kv, out, log_sums, grad, grad_q, grad_kv, *ctx.options)
        return grad_q, grad_kv, None, None
