"""Attention on a GPU without padding: torch's flash kernel on packed rows, and its flex kernel for global tokens."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels.attention.mask import AttentionMask
from lmkit.kernels.attention.padded import fused_attend, split_heads
from lmkit.kernels.dropout import DropoutState
from lmkit.kernels.hardware import HALF_PRECISIONS, cuda_generation
from lmkit.kernels.transfer import to_device

_BLOCK = 128  # the size of the blocks in flex attention's mask


def choose_kernel(
    mask: AttentionMask, dtype: torch.dtype, head_width: int, has_dropout: bool, generation: int
) -> Literal["flash", "flex", "padded"]:
    """Return the name of the fastest attention kernel for this input. `generation` is CUDA's major compute capability.

    "padded" is torch's ordinary fused attention, which needs no padding if the lengths are equal.
    """
    lengths = np.diff(mask.offsets)
    has_window = mask.window is not None and mask.window < lengths.max() - 1
    if generation < 8 or (not has_window and lengths.min() == lengths.max()):
        return "padded"
    fits_flash = dtype in HALF_PRECISIONS and head_width % 8 == 0 and head_width <= 128
    if fits_flash and not (has_window and mask.shared_keys.any()):
        return "flash"
    return "flex" if has_window and not has_dropout and head_width in (16, 32, 64, 128) else "padded"


def gpu_attend(qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute `attend` on an accelerator, with the kernel that `choose_kernel` picks."""
    width = qkv.size(1) // (mask.heads + 2 * mask.kv_heads)
    kernel = choose_kernel(mask, qkv.dtype, width, dropout is not None, cuda_generation(qkv.device))
    if kernel == "flex":
        return flex_attend(qkv, mask, _compiled_flex())
    return (flash_attend if kernel == "flash" else fused_attend)(qkv, mask, dropout)


def flash_attend(qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None = None) -> Tensor:
    """Compute `attend` with flash attention. This calls the operator behind torch's `varlen_attn`, to get dropout."""
    q, k, v = (x.transpose(0, 1) for x in split_heads(qkv, mask))
    starts, longest = np.unique(mask.offsets).astype(np.int32), int(np.diff(mask.offsets).max())
    offsets, reach = to_device(starts, qkv.device), {}
    if mask.window is not None and mask.window < longest - 1:
        reach = {"window_size_left": mask.window, "window_size_right": 0 if mask.causal else mask.window}
    options = (offsets, offsets, longest, longest, dropout.p if dropout else 0.0, mask.causal, False)
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *options, **reach)[0]
    return out.flatten(1)


def flex_attend(qkv: Tensor, mask: AttentionMask, kernel: Callable[..., Any]) -> Tensor:
    """Compute `attend` with flex attention, on all sequences as one row. A dummy sequence fills the last block."""
    from torch.nn.attention.flex_attention import BlockMask

    spare = -len(qkv) % _BLOCK
    whole = mask._replace(offsets=np.append(mask.offsets, len(qkv) + spare), shared=np.append(mask.shared_keys, 0))
    ranges = visible_ranges(whole)
    start, shared_end, first, end = (to_device(column.astype(np.int32), qkv.device) for column in ranges)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((key >= start[query]) & (key < shared_end[query])) | ((key >= first[query]) & (key < end[query]))

    table = block_table(ranges, _BLOCK)
    lists = (table.sum(1), np.argsort(~table, axis=1, kind="stable"))
    counts, blocks = (to_device(each.astype(np.int32)[None, None], qkv.device) for each in lists)
    block_mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=_BLOCK, mask_mod=sees)
    q, k, v = split_heads(F.pad(qkv, (0, 0, 0, spare))[None], mask)
    out: Tensor = kernel(q, k, v, block_mask=block_mask, enable_gqa=mask.heads != mask.kv_heads)
    return out[0, :, : len(qkv)].transpose(0, 1).flatten(1)


def visible_ranges(mask: AttentionMask) -> np.ndarray:
    """Return [4, tokens]: the start and end of the global keys that each query sees, then those of its window."""
    lengths, rows = np.diff(mask.offsets), np.arange(mask.offsets[-1])
    start, end, shared = (np.repeat(x, lengths) for x in (mask.offsets[:-1], mask.offsets[1:], mask.shared_keys))
    reach = len(rows) if mask.window is None else mask.window
    last = rows if mask.causal else rows + reach
    return np.stack([start, start + shared, np.maximum(rows - reach, start), np.minimum(last + 1, end)])


def block_table(ranges: np.ndarray, size: int) -> np.ndarray:
    """Return a boolean [query blocks, key blocks] table: whether any query in one block sees any key in the other.

    `ranges` is from `visible_ranges`, and a block has `size` tokens.
    """
    blocks = ranges.shape[1] // size
    steps = np.zeros((blocks, blocks + 1), np.int64)
    for first, end in (ranges[:2], ranges[2:]):
        (queries,) = np.nonzero(first < end)
        np.add.at(steps, (queries // size, first[queries] // size), 1)
        np.add.at(steps, (queries // size, -(-end[queries] // size)), -1)
    return steps.cumsum(1)[:, :-1] > 0


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)
