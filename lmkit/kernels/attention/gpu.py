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

_BLOCK = 128  # of flex attention's table


def choose_kernel(
    pattern: AttentionMask, dtype: torch.dtype, head_width: int, has_dropout: bool, generation: int
) -> Literal["flash", "flex", "padded"]:
    """`generation` is CUDA's major compute capability. `padded` pads nothing if the lengths are equal."""
    lengths = np.diff(pattern.offsets)
    has_window = pattern.window is not None and pattern.window < lengths.max() - 1
    if generation < 8 or (not has_window and lengths.min() == lengths.max()):
        return "padded"
    fits_flash = dtype in HALF_PRECISIONS and head_width % 8 == 0 and head_width <= 128
    if fits_flash and not (has_window and pattern.shared_keys.any()):
        return "flash"
    return "flex" if has_window and not has_dropout and head_width in (16, 32, 64, 128) else "padded"


def gpu_attend(qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    width = qkv.size(1) // (pattern.heads + 2 * pattern.kv_heads)
    kernel = choose_kernel(pattern, qkv.dtype, width, noise is not None, cuda_generation(qkv.device))
    if kernel == "flex":
        return flex_attend(qkv, pattern, _compiled_flex())
    return (flash_attend if kernel == "flash" else fused_attend)(qkv, pattern, noise)


def flash_attend(qkv: Tensor, pattern: AttentionMask, noise: DropoutState | None = None) -> Tensor:
    """The operator behind torch's `varlen_attn`, which itself has no dropout."""
    q, k, v = (x.transpose(0, 1) for x in split_heads(qkv, pattern))
    starts, longest = np.unique(pattern.offsets).astype(np.int32), int(np.diff(pattern.offsets).max())
    offsets, reach = to_device(starts, qkv.device), {}
    if pattern.window is not None and pattern.window < longest - 1:
        reach = {"window_size_left": pattern.window, "window_size_right": 0 if pattern.causal else pattern.window}
    how = (offsets, offsets, longest, longest, noise.p if noise else 0.0, pattern.causal, False)
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *how, **reach)[0]
    return out.flatten(1)


def flex_attend(qkv: Tensor, pattern: AttentionMask, kernel: Callable[..., Any]) -> Tensor:
    """All sequences as one, filled up to whole blocks by one more."""
    from torch.nn.attention.flex_attention import BlockMask

    spare = -len(qkv) % _BLOCK
    whole = pattern._replace(
        offsets=np.append(pattern.offsets, len(qkv) + spare), shared=np.append(pattern.shared_keys, 0)
    )
    ranges = visible_ranges(whole)
    start, shared_end, first, end = (to_device(column.astype(np.int32), qkv.device) for column in ranges)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((key >= start[query]) & (key < shared_end[query])) | ((key >= first[query]) & (key < end[query]))

    table = block_table(ranges, _BLOCK)
    lists = (table.sum(1), np.argsort(~table, axis=1, kind="stable"))
    counts, blocks = (to_device(each.astype(np.int32)[None, None], qkv.device) for each in lists)
    mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=_BLOCK, mask_mod=sees)
    q, k, v = split_heads(F.pad(qkv, (0, 0, 0, spare))[None], pattern)
    out: Tensor = kernel(q, k, v, block_mask=mask, enable_gqa=pattern.heads != pattern.kv_heads)
    return out[0, :, : len(qkv)].transpose(0, 1).flatten(1)


def visible_ranges(pattern: AttentionMask) -> np.ndarray:
    """[4, tokens]: the start and the end of the shared keys that each query sees, and those of the near ones."""
    lengths, rows = np.diff(pattern.offsets), np.arange(pattern.offsets[-1])
    start, end, shared = (
        np.repeat(x, lengths) for x in (pattern.offsets[:-1], pattern.offsets[1:], pattern.shared_keys)
    )
    reach = len(rows) if pattern.window is None else pattern.window
    last = rows if pattern.causal else rows + reach
    return np.stack([start, start + shared, np.maximum(rows - reach, start), np.minimum(last + 1, end)])


def block_table(ranges: np.ndarray, size: int) -> np.ndarray:
    """[blocks, blocks]: whether any query of the one sees any key of the other."""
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
