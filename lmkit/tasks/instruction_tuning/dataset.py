"""The samples of `instruction_tuning`: conversations of which only the answers are targets."""

from collections.abc import Sequence

import numpy as np

from lmkit.data.datasets.base import IGNORE, Dataset, Item
from lmkit.data.storage.indexed import IndexedArrays


class Conversations(Dataset):
    """Conversations whose target is the next token within each answer, and `IGNORE` elsewhere.

    A sample ends with its last target. A conversation that is too long is cut there and gets no end token.

    Args:
        parts: For each part of the split, the conversations' ids, and their answers as start, end, start, end, ...
        limit: The most input tokens of a sample.
        pad: The id of the padding token.

    Attributes:
        answer_tokens: The number of targets in each whole conversation, [conversations].
        kept_tokens: How many of them lie within the limit, [conversations].
    """

    def __init__(self, parts: Sequence[tuple[IndexedArrays, IndexedArrays]], limit: int, pad: int) -> None:
        self._parts, self.pad = parts, pad
        self._part_starts = np.cumsum([0, *(len(ids) for ids, _ in parts)])
        spans = np.concatenate([answers.read(0, answers.total) for _, answers in parts]).reshape(-1, 2)
        counts = np.concatenate([answers.sizes for _, answers in parts]).astype(np.int64) // 2
        firsts = np.cumsum(counts) - counts  # each conversation's first row in `spans`
        starts, ends = spans.clip(1).T  # nothing predicts a conversation's first token
        kept = (ends.clip(max=limit + 1) - starts).clip(0)
        self.answer_tokens = np.add.reduceat(ends - starts, firsts)
        self.kept_tokens = np.add.reduceat(kept, firsts)
        self._sizes = np.maximum.reduceat(np.where(kept > 0, starts + kept - 1, 0), firsts)

    def __len__(self) -> int:
        return len(self._sizes)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._sizes[indices])

    def item(self, index: int, rng: np.random.Generator) -> Item:
        part = int(self._part_starts.searchsorted(index, "right")) - 1
        ids, answers = (arrays[index - self._part_starts[part]] for arrays in self._parts[part])
        ids = ids[: self._sizes[index] + 1]
        target = np.full(len(ids), IGNORE)
        for start, end in answers.reshape(-1, 2).tolist():
            target[start:end] = ids[start:end]
        return {"src_tokens": ids[:-1], "target": target[1:]}
