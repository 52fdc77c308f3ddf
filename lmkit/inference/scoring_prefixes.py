"""Running a causal model on many sequences so that a prefix which several of them share is computed only once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.kernels import AttentionMask, attend, to_device
from lmkit.modules import KeyValueCache, Layout


class PrefixTree(KeyValueCache):
    """The distinct prefixes of some sequences. A node is the last token of a prefix, and the stack gets one row each.

    To the stack, this is one step of generation: every node is a new token, and its ancestors are its cached tokens.
    So all layers work on the nodes, and only attention sees the sequences written out.

    Args:
        sequences: The token ids. A sequence shares only with the one before it, so they should be sorted.
        device: Where the model is.

    Attributes:
        tokens: [nodes], the token id of each node.
        nodes: For each sequence, the node of each of its tokens.
    """

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        self.nodes: list[np.ndarray] = []
        count, previous, previous_nodes = 0, np.zeros(0, np.int64), np.zeros(0, np.int64)
        for sequence in map(np.asarray, sequences):
            shared = _common_length(previous, sequence)
            new = len(sequence) - shared
            self.nodes.append(np.concatenate([previous_nodes[:shared], np.arange(count, count + new)]))
            count, previous, previous_nodes = count + new, sequence, self.nodes[-1]
        written_out = np.concatenate(self.nodes)
        first_places = np.unique(written_out, return_index=True)[1]
        lengths = [len(sequence) for sequence in sequences]

        super().__init__(count, max(lengths))
        self.lengths = np.concatenate([np.arange(length) for length in lengths])[first_places]
        self.tokens = np.concatenate([*sequences])[first_places]
        self._offsets, self._device = np.cumsum([0, *lengths]), device
        self._written_out, self._first_places = to_device(written_out, device), to_device(first_places, device)

    def features(self, stack: nn.Module, nodes: Tensor) -> Tensor:
        """Run the stack once, and return the features of these nodes, [nodes, width]."""
        tokens = to_device(self.tokens[:, None], self._device)
        cache = self if self.lengths.any() else None  # sequences of one token have nothing earlier to attend to
        features: Tensor = stack(tokens, Layout.of(tokens, None, cache=cache), nodes)
        return features

    def attend(
        self, layer: nn.Module, qkv: Tensor, heads: int, kv_heads: int, window: int | None, bias: Tensor | None = None
    ) -> Tensor:
        """Return each node's attention to itself and its ancestors, [nodes, heads * dim]."""
        mask = AttentionMask(self._offsets, heads, kv_heads, True, window)
        if len(self._written_out) == len(qkv):  # nothing is shared
            return attend(qkv, mask, None, bias)
        return attend(qkv.index_select(0, self._written_out), mask, None, bias).index_select(0, self._first_places)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest prefix that two sequences share."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter
