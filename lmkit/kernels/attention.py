"""Self-attention within each of many packed sequences.

`qkv` is [tokens, (heads + 2 kv_heads) * dim]: the queries, the keys, then the values. Sequence s is rows
`offsets[s]` to `offsets[s + 1]`. The result is [tokens, heads * dim]. With `window`, a token sees only those
at most that far away.
"""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.dropout import Noise, keep_mask


def _split_heads(qkv: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    """[..., length, width] to three of [..., heads or kv_heads, length, dim]."""
    by_head = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).transpose(-2, -3)
    return tuple(by_head.split([heads, kv_heads, kv_heads], dim=-3))


def _visible(length: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]"""
    reach = length if window is None else window
    return torch.ones(length, length, dtype=torch.bool, device=device).tril(0 if causal else reach).triu(-reach)


def plain_attend(
    qkv: Tensor,
    offsets: np.ndarray,
    heads: int,
    kv_heads: int,
    causal: bool,
    noise: Noise | None,
    window: int | None = None,
) -> Tensor:
    results = []
    for start, end in itertools.pairwise(offsets.tolist()):
        q, k, v = _split_heads(qkv[start:end], heads, kv_heads)
        k, v = (x.repeat_interleave(heads // kv_heads, dim=0) for x in (k, v))
        scores = q @ k.mT / q.size(-1) ** 0.5  # [heads, queries, keys]
        weights = scores.masked_fill(~_visible(end - start, causal, window, qkv.device), -torch.inf).softmax(-1)
        if noise is not None:
            keep = keep_mask(noise._replace(keys=noise.keys[start:end]), heads, end - start)
            weights = weights * keep.transpose(0, 1) * noise.scale
        results.append((weights.to(v.dtype) @ v).transpose(0, 1).flatten(1))
    return torch.cat(results)


def fused_attend(
    qkv: Tensor,
    offsets: np.ndarray,
    heads: int,
    kv_heads: int,
    causal: bool,
    noise: Noise | None,
    window: int | None = None,
) -> Tensor:
    """torch's fused attention, for accelerators. Uneven sequences are padded for this one step."""
    lengths = np.diff(offsets)
    lengths = lengths[lengths > 0]
    real = np.arange(lengths.max()) < lengths[:, None]  # [sequences, longest]
    mask = places = None
    if not real.all():
        places = torch.from_numpy(np.flatnonzero(real)).to(qkv.device, non_blocking=True)
        qkv = qkv.new_zeros(real.size, qkv.size(1)).index_copy(0, places, qkv)
        if not causal:  # a causal query never reaches the padding to its right
            mask = torch.from_numpy(real[:, None, None, :]).to(qkv.device, non_blocking=True)
    if window is not None:
        near, causal = _visible(real.shape[1], causal, window, qkv.device), False
        mask = near if mask is None else near & mask | torch.eye(len(near), dtype=torch.bool, device=qkv.device)
    q, k, v = _split_heads(qkv.unflatten(0, real.shape), heads, kv_heads)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, noise.p if noise else 0.0, is_causal=causal, enable_gqa=heads != kv_heads
    )
    out = out.transpose(1, 2).reshape(real.size, -1)
    return out if places is None else out.index_select(0, places)


class _NativeAttend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        offsets: np.ndarray,
        heads: int,
        kv_heads: int,
        causal: bool,
        noise: Noise | None,
        window: int | None,
    ) -> Tensor:
        reach = len(qkv) if window is None else min(window, len(qkv))
        ctx.how = (offsets, heads, kv_heads, causal, noise.for_kernel() if noise else None, reach)
        out = qkv.new_empty(qkv.size(0), qkv.size(1) // (heads + 2 * kv_heads) * heads)
        log_sums = qkv.new_empty(qkv.size(0), heads)
        native.call("attention", qkv, out, log_sums, None, None, *ctx.how)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sums = ctx.saved_tensors
        grad_qkv = qkv.new_empty(qkv.shape)
        native.call("attention", qkv, out, log_sums, grad, grad_qkv, *ctx.how)
        return grad_qkv, None, None, None, None, None, None


def attend(
    qkv: Tensor,
    offsets: np.ndarray,
    heads: int,
    kv_heads: int,
    causal: bool = False,
    noise: Noise | None = None,
    window: int | None = None,
) -> Tensor:
    if native.applies(qkv):
        return _NativeAttend.apply(qkv, offsets, heads, kv_heads, causal, noise, window)
    return (plain_attend if qkv.is_cpu else fused_attend)(qkv, offsets, heads, kv_heads, causal, noise, window)
