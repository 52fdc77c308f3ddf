"""Self-attention within each of many packed sequences: the plain version, and the choice of a fast one."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmkit.kernels import native
from lmkit.kernels.attention.gpu import gpu_attend
from lmkit.kernels.attention.mask import AttentionMask, bias_at
from lmkit.kernels.attention.padded import biased_attend, split_heads
from lmkit.kernels.dropout import DropoutState, keep_mask


def attend(qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None, bias: Tensor | None = None) -> Tensor:
    """Compute self-attention with the fastest kernel that suits the device.

    Args:
        qkv: [tokens, (heads + 2 * kv_heads) * dim], each token's queries, then its keys, then its values.
        mask: Which keys each query attends to.
        dropout: The dropout of the attention weights.
        bias: [heads, 2 * reach + 1], added to the scaled scores. Column `reach + d` is for a key that is `d`
            positions after the query. It cannot be combined with global tokens.

    Returns:
        [tokens, heads * dim].
    """
    if native.applies(qkv):
        return _NativeAttend.run(qkv, None if bias is None else bias.float(), mask, dropout)
    if qkv.is_cpu:
        return plain_attend(qkv, mask, dropout, bias)
    return gpu_attend(qkv, mask, dropout) if bias is None else biased_attend(qkv, mask, dropout, bias)


def plain_attend(
    qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None, bias: Tensor | None = None
) -> Tensor:
    """The reference implementation of `attend`, which the fast kernels are tested against."""
    results, heads = [], mask.heads
    for (start, end), shared in zip(itertools.pairwise(mask.offsets.tolist()), mask.shared_keys, strict=True):
        q, k, v = split_heads(qkv[start:end], mask)
        k, v = (x.repeat_interleave(heads // mask.kv_heads, dim=0) for x in (k, v))
        scores = q @ k.mT / q.size(-1) ** 0.5  # [heads, queries, keys]
        positions = torch.arange(end - start, device=qkv.device)
        if bias is not None:
            scores = scores + bias_at(bias, positions - positions[:, None])
        visible = mask.is_near(positions[:, None], positions) | (positions < shared)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        if dropout is not None:
            keep = keep_mask(dropout._replace(keys=dropout.keys[start:end]), heads, end - start)
            weights = weights * keep.transpose(0, 1) * dropout.scale
        results.append((weights.to(v.dtype) @ v).transpose(0, 1).flatten(1))
    return torch.cat(results)


class _NativeAttend(native.Kernel):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor | None, mask: AttentionMask, dropout: DropoutState | None
    ) -> Tensor:
        offsets, heads, kv_heads, causal, window, _ = mask
        window = len(qkv) if window is None else min(window, len(qkv))
        state = dropout.for_kernel() if dropout else None
        ctx.options = (offsets, heads, kv_heads, causal, state, window, mask.shared_keys)
        ctx.sequences = len(offsets) - 1
        out = qkv.new_empty(qkv.size(0), qkv.size(1) // (heads + 2 * kv_heads) * heads)
        log_sums = qkv.new_empty(qkv.size(0), heads)
        native.call("attention", qkv, out, log_sums, None, None, bias, None, *ctx.options)
        ctx.save_for_backward(qkv, bias, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        qkv, bias, out, log_sums = ctx.saved_tensors
        grad_qkv, grad_bias = qkv.new_empty(qkv.shape), None
        if ctx.needs_input_grad[1]:  # each sequence has rows of its own, so that threads never share one
            grad_bias = bias.new_zeros(ctx.sequences * bias.size(0), bias.size(1))
        native.call("attention", qkv, out, log_sums, grad, grad_qkv, bias, grad_bias, *ctx.options)
        if grad_bias is not None:
            grad_bias = grad_bias.unflatten(0, (ctx.sequences, -1)).sum(0)
        return grad_qkv, grad_bias, None, None
