"""The description of which keys each query attends to, and the bias by relative position."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class AttentionMask(NamedTuple):
    """The sequence boundaries, the head counts and the attention pattern of one layer, for packed tokens."""

    offsets: np.ndarray  # [sequences + 1]: sequence s is the rows offsets[s] to offsets[s + 1]
    heads: int
    kv_heads: int
    causal: bool = False
    window: int | None = None  # a token attends only to tokens that are at most this far away
    shared: np.ndarray | None = None  # [sequences]: every token also attends to this many first tokens; not if causal

    @property
    def shared_keys(self) -> np.ndarray:
        """[sequences]: the number of global tokens at the start of each sequence."""
        return np.zeros(len(self.offsets) - 1, np.int64) if self.shared is None else self.shared

    def is_near(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return whether causality and the window let the query positions see the key positions. They broadcast."""
        behind = queries - keys
        reach = 2**62 if self.window is None else self.window
        return (behind <= reach) & (behind >= (0 if self.causal else -reach))


def bias_at(table: Tensor, distances: Tensor) -> Tensor:
    """Look up the score bias of each head for the given distances (key position minus query position).

    Args:
        table: [heads, 2 * reach + 1], the bias for the distances from -reach to reach.
        distances: [..., queries, keys].

    Returns:
        [..., heads, queries, keys].
    """
    reach = table.size(1) // 2
    return table[:, distances + reach].movedim(0, -3)
