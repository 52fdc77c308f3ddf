"""The CPU kernel for one step of generation. `KeyValueCache.attend` has the plain version."""

import numpy as np
from torch import Tensor

from lmkit.kernels import native


def native_attention_step(
    qkv: Tensor, stored: Tensor, positions: np.ndarray, heads: int, window: int | None, bias: Tensor | None
) -> Tensor:
    """Write each row's new key and value into `stored`, and return its attention output, [rows, heads * dim].

    Args:
        qkv: [rows, (heads + 2 kv_heads) * dim], the fused projection of each row's newest token.
        stored: [rows, 2 kv_heads, room, dim], contiguous: the keys and then the values of the earlier tokens.
        positions: [rows], the position of each newest token. It attends to that position and the ones before it.
        heads: The number of query heads.
        window: How far back a token attends, or None.
        bias: [heads, 2 * reach + 1], a score bias by relative distance, or None.
    """
    rows, _, room, dim = stored.shape
    out = qkv.new_empty(rows, heads * dim)
    native.call("attention_step", qkv, stored, out, bias, positions, heads, room if window is None else window)
    return out
