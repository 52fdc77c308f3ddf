"""Self-attention within each of many packed sequences.

`qkv` is [tokens, (heads + 2 kv_heads) * dim]: the queries, the keys, then the values. The result is
[tokens, heads * dim].
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.attention.gpu import gpu_attend
from lmkit.kernels.attention.mask import AttentionMask
from lmkit.kernels.attention.padded import split_heads
from lmkit.kernels.dropout import DropoutState, keep_mask


def plain_attend(qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    results, heads = [], pattern.heads
    for (start, end), shared in zip(itertools.pairwise(pattern.offsets.tolist()), pattern.shared_keys, strict=True):
        q, k, v = split_heads(qkv[start:end], pattern)
        k, v = (x.repeat_interleave(heads // pattern.kv_heads, dim=0) for x in (k, v))
        scores = q @ k.mT / q.size(-1) ** 0.5  # [heads, queries, keys]
        places = torch.arange(end - start, device=qkv.device)
        visible = pattern.is_near(places[:, None], places) | (places < shared)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        if noise is not None:
            keep = keep_mask(noise._replace(keys=noise.keys[start:end]), heads, end - start)
            weights = weights * keep.transpose(0, 1) * noise.scale
        results.append((weights.to(v.dtype) @ v).transpose(0, 1).flatten(1))
    return torch.cat(results)


class _NativeAttend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None) -> Tensor:
        offsets, heads, kv_heads, causal, window, _ = pattern
        reach = len(qkv) if window is None else min(window, len(qkv))
        ctx.how = (offsets, heads, kv_heads, causal, noise.for_kernel() if noise else None, reach, pattern.shared_keys)
        out = qkv.new_empty(qkv.size(0), qkv.size(1) // (heads + 2 * kv_heads) * heads)
        log_sums = qkv.new_empty(qkv.size(0), heads)
        native.call("attention", qkv, out, log_sums, None, None, *ctx.how)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        qkv, out, log_sums = ctx.saved_tensors
        grad_qkv = qkv.new_empty(qkv.shape)
        native.call("attention", qkv, out, log_sums, grad, grad_qkv, *ctx.how)
        return grad_qkv, None, None


def attend(qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    if native.applies(qkv):
        return _NativeAttend.apply(qkv, pattern, noise)
    return (plain_attend if qkv.is_cpu else gpu_attend)(qkv, pattern, noise)
