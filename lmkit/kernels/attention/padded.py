"""Attention through torch's own operations, for any device. Sequences are padded for this one step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmkit.kernels.attention.mask import AttentionMask, bias_at
from lmkit.kernels.dropout import DropoutState
from lmkit.kernels.hardware import HALF_PRECISIONS, cuda_generation
from lmkit.kernels.padding import Padding
from lmkit.kernels.transfer import to_device

_SMALLEST_BLOCK = 32
_ROUND_LENGTH = 128  # a batch whose sequences all have one multiple of this length is taken for a shape that recurs
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def split_heads(qkv: Tensor, mask: AttentionMask) -> tuple[Tensor, ...]:
    """Split [..., length, width] into queries, keys and values, each [..., heads or kv_heads, length, dim]."""
    return _split(qkv, [mask.heads, mask.kv_heads, mask.kv_heads])


def _split(joined: Tensor, heads: Sequence[int]) -> tuple[Tensor, ...]:
    """Split [..., length, sum(heads) * dim] into a [..., count, length, dim] tensor for each count in `heads`.

    It splits before transposing, so that the backward pass concatenates straight into the layout of `joined`.
    """
    parts = joined.unflatten(-1, (sum(heads), -1)).split(list(heads), dim=-2)
    return tuple(part.transpose(-2, -3) for part in parts)


def torch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    shape_recurs: bool = False,
) -> Tensor:
    """Call `scaled_dot_product_attention` on [batch, heads, length, dim] so that it avoids two slow kernels.

    Grouped keys and values are repeated unless flash attention applies. The memory-efficient kernel takes no groups,
    so torch would fall back to the one whose memory is quadratic in the length.

    cuDNN's kernel, torch's first choice on an H100, builds a graph for each new shape. So it is allowed only if
    `shape_recurs`, which says that later calls will have the same shape.
    """
    group = q.size(1) // k.size(1)
    fits_flash = mask is None and q.dtype in HALF_PRECISIONS and q.size(-1) <= 128
    if group > 1 and not (fits_flash and cuda_generation(q.device) >= 8):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    is_grouped = q.size(1) != k.size(1)
    if shape_recurs or q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=is_grouped)
    with sdpa_kernel(_ALL_BUT_CUDNN):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=is_grouped)


def fused_attend(qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute `attend` with torch's fused attention, on padded sequences."""
    lengths, p = np.diff(mask.offsets), dropout.p if dropout else 0.0
    if mask.window is not None and mask.window < lengths.max() - 1:
        return _attend_in_blocks(qkv, mask, p)
    padding = Padding(lengths[lengths > 0], qkv.device)
    # A causal query never reaches the padding to its right.
    visible = padding.is_real[:, None, None] if padding.is_needed and not mask.causal else None
    q, k, v = split_heads(padding.pad(qkv), mask)
    # The choice depends on the batch alone, so a recomputed block and a resumed run take the same kernel.
    shape_recurs = not padding.is_needed and q.size(2) % _ROUND_LENGTH == 0
    return padding.pack_heads(torch_attention(q, k, v, visible, p, mask.causal, shape_recurs))


def biased_attend(qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None, bias: Tensor) -> Tensor:
    """Compute `attend` with a score bias, which torch's fused attention takes as an additive mask."""
    lengths = np.diff(mask.offsets)
    padding = Padding(lengths[lengths > 0], qkv.device)
    q, k, v = split_heads(padding.pad(qkv), mask)
    distances, visible = distances_and_visibility(mask, padding)
    additive = torch.where(visible, bias_at(bias.float(), distances).to(q.dtype), -torch.inf)
    return padding.pack_heads(torch_attention(q, k, v, additive, dropout.p if dropout else 0.0))


def distances_and_visibility(mask: AttentionMask, padding: Padding) -> tuple[Tensor, Tensor]:
    """Return key position minus query position, [1, queries, keys], and which keys each query sees.

    The second tensor is [sequences or 1, 1, queries, keys]. A padding query sees itself, so that no softmax is empty.
    """
    positions = torch.arange(padding.length, device=padding.device)
    distances = positions - positions[:, None]
    visible = mask.is_near(positions[:, None], positions)[None, None]
    if padding.is_needed and not mask.causal:
        visible = visible & (padding.is_real[:, None, None] | (distances == 0))
    return distances[None], visible


def _attend_in_blocks(qkv: Tensor, mask: AttentionMask, p: float) -> Tensor:
    """Compute sliding-window attention at a cost that is linear in the length.

    Each block of queries gets the global keys, the keys of its own block, and those of the neighbouring blocks.
    """
    size, lengths, device = max(mask.window or 0, _SMALLEST_BLOCK), np.diff(mask.offsets), qkv.device
    padding = Padding(lengths, device, math.ceil(lengths.max() / size) * size)
    padded = padding.pad(qkv)
    queries = torch.arange(padded.size(1), device=device).view(-1, size)  # [blocks, size]
    near = queries[:, :1] + torch.arange(-size, size if mask.causal else 2 * size, device=device)  # [blocks, keys]
    first = torch.arange(int(mask.shared_keys.max()), device=device)
    shared, ends = (to_device(counts, device)[:, None, None, None] for counts in (mask.shared_keys, lengths))

    sees_near = mask.is_near(queries[..., None], near[:, None]) & (near[:, None] >= shared) & (near[:, None] < ends)
    sees_near |= (near[:, None] == queries[..., None]) & (queries[..., None] >= ends)  # padding must see something
    sees_first = (first < shared).expand(-1, *queries.shape, -1)
    visible = torch.cat([sees_first, sees_near], dim=-1).flatten(0, 1)[:, None]

    key_positions = torch.cat([first.expand(len(near), -1), near.clamp(0, padded.size(1) - 1)], dim=1)
    q = split_heads(padded.unflatten(1, queries.shape).flatten(0, 1), mask)[0]
    kv = padded[..., q.size(1) * q.size(3) :][:, key_positions].flatten(0, 1)
    k, v = _split(kv, [mask.kv_heads, mask.kv_heads])
    return padding.pack_heads(torch_attention(q, k, v, visible, p))
