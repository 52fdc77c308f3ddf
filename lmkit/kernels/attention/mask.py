"""Which keys a query sees."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class AttentionMask(NamedTuple):
    offsets: np.ndarray  # [sequences + 1]: sequence s is the rows offsets[s] to offsets[s + 1]
    heads: int
    kv_heads: int
    causal: bool = False
    window: int | None = None  # a token sees only those at most this far away
    shared: np.ndarray | None = None  # [sequences]: and this many first tokens of its sequence; not if causal

    @property
    def shared_keys(self) -> np.ndarray:
        return np.zeros(len(self.offsets) - 1, np.int64) if self.shared is None else self.shared

    def is_near(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For positions that broadcast."""
        behind, reach = queries - keys, 2**62 if self.window is None else self.window
        return (behind <= reach) & (behind >= (0 if self.causal else -reach))
