"""Attention through torch's own operations, for any device. Uneven sequences are padded for this one step."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmkit.data.randomness import keys
from lmkit.kernels.attention.mask import AttentionMask
from lmkit.kernels.dropout import DropoutState, dropout_add
from lmkit.kernels.hardware import HALF_PRECISIONS, cuda_generation
from lmkit.kernels.transfer import to_device

_SMALLEST_BLOCK = 32
_ROUND_LENGTH = 128  # a batch whose sequences all have one multiple of this length is taken for a shape that recurs
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def split_heads(qkv: Tensor, pattern: AttentionMask) -> tuple[Tensor, ...]:
    """[..., length, width] to three of [..., heads or kv_heads, length, dim]."""
    return _split(qkv, [pattern.heads, pattern.kv_heads, pattern.kv_heads])


def _split(joined: Tensor, heads: Sequence[int]) -> tuple[Tensor, ...]:
    """Split before transposing: the backward pass then concatenates straight into the layout of `joined`."""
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

    cuDNN's kernel, torch's first choice on an H100, builds a graph for each new shape. It is left to the calls whose
    `shape_recurs`.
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


class _Padding:
    def __init__(self, lengths: np.ndarray, device: torch.device, multiple: int = 1) -> None:
        self._real = np.arange(-(-lengths.max() // multiple) * multiple) < lengths[:, None]
        self.is_even, self._device = bool(self._real.all()), device
        self._places = None if self.is_even else self.put(np.flatnonzero(self._real))

    def put(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._device)

    @property
    def real(self) -> Tensor:
        """[sequences, length]"""
        return self.put(self._real)

    def pad(self, rows: Tensor) -> Tensor:
        if self._places is not None:
            rows = rows.new_zeros(self._real.size, *rows.shape[1:]).index_copy_(0, self._places, rows)
        return rows.unflatten(0, self._real.shape)

    def pack(self, by_head: Tensor) -> Tensor:
        """From [sequences or blocks, heads, length, dim]."""
        rows = by_head.transpose(1, 2).reshape(self._real.size, -1)
        return rows if self._places is None else rows.index_select(0, self._places)


def fused_attend(qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    lengths, dropout = np.diff(pattern.offsets), noise.p if noise else 0.0
    if pattern.window is not None and pattern.window < lengths.max() - 1:
        return _attend_in_blocks(qkv, pattern, dropout)
    padding = _Padding(lengths[lengths > 0], qkv.device)
    # A causal query never reaches the padding to its right.
    mask = None if padding.is_even or pattern.causal else padding.real[:, None, None]
    q, k, v = split_heads(padding.pad(qkv), pattern)
    # The choice depends on the batch alone, so a recomputed block and a resumed run take the same kernel.
    shape_recurs = padding.is_even and q.size(2) % _ROUND_LENGTH == 0
    return padding.pack(torch_attention(q, k, v, mask, dropout, pattern.causal, shape_recurs))


def _attend_in_blocks(qkv: Tensor, pattern: AttentionMask, dropout: float) -> Tensor:
    """Each block of queries gets the shared keys, its own and its neighbours', so the cost is linear in the length."""
    size, lengths = max(pattern.window or 0, _SMALLEST_BLOCK), np.diff(pattern.offsets)
    padding, most_shared = _Padding(lengths, qkv.device, size), int(pattern.shared_keys.max())
    padded = padding.pad(qkv)
    queries = torch.arange(padded.size(1), device=qkv.device).view(-1, size)  # [blocks, size]
    near = queries[:, :1] + torch.arange(-size, size if pattern.causal else 2 * size, device=qkv.device)
    shared, ends = (padding.put(counts)[:, None, None, None] for counts in (pattern.shared_keys, lengths))
    first = torch.arange(most_shared, device=qkv.device)
    seen = pattern.is_near(queries[..., None], near[:, None]) & (near[:, None] >= shared) & (near[:, None] < ends)
    seen |= (near[:, None] == queries[..., None]) & (queries[..., None] >= ends)  # padding must see something
    mask = torch.cat([(first < shared).expand(-1, *queries.shape, -1), seen], dim=-1).flatten(0, 1)[:, None]
    gathered = torch.cat([first.expand(len(near), -1), near.clamp(0, padded.size(1) - 1)], dim=1)
    q = split_heads(padded.unflatten(1, queries.shape).flatten(0, 1), pattern)[0]
    kv = padded[..., q.size(1) * q.size(3) :][:, gathered].flatten(0, 1)
    k, v = _split(kv, [pattern.kv_heads, pattern.kv_heads])
    return padding.pack(torch_attention(q, k, v, mask, dropout))


def attend_globally(q: Tensor, kv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    """The shared tokens' own attention, to all of their sequence. `q` and `noise` have a row for each of them."""
    asking, whole = _Padding(pattern.shared_keys, q.device), _Padding(np.diff(pattern.offsets), q.device)
    q = asking.pad(q).unflatten(-1, (pattern.heads, -1)).transpose(1, 2)
    k, v = _split(whole.pad(kv), [pattern.heads, pattern.heads])
    mask = None if whole.is_even else whole.real[:, None, None]
    if noise is None or not q.is_cpu:
        return asking.pack(torch_attention(q, k, v, mask, noise.p if noise else 0.0))
    scores = q * q.size(-1) ** -0.5 @ k.mT  # [sequences, heads, shared, length]
    weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
    tokens = asking.pad(torch.from_numpy(noise.keys.astype(np.int64))).numpy()
    rows = keys(tokens[:, None], np.arange(pattern.heads)[:, None]).astype(np.uint32).ravel()
    return asking.pack(dropout_add(weights.flatten(0, 2), None, noise._replace(keys=rows)).view_as(weights) @ v)
