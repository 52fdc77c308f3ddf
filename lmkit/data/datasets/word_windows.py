"""The samples of `token_classification`: overlapping windows, which share out the words of each sentence."""

import array
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lmkit.data.datasets.base import IGNORE, Dataset, Item
from lmkit.data.datasets.windows import window_starts
from lmkit.data.storage.indexed import IndexedArrays


class Tagged(NamedTuple):
    """The predictions for the words of one window, or of one sentence."""

    sentence: int  # the sentence's index in its split
    words: list[int]  # each word's index in the sentence
    classes: list[int]  # each word's most probable class
    scores: list[float]  # the probability of that class


def by_sentence(windows: Iterable[Tagged]) -> Iterator[Tagged]:
    """Join the predictions of each sentence's windows, which must come in the order of their sample ids."""
    for sentence, group in itertools.groupby(windows, lambda window: window.sentence):
        whole = Tagged(sentence, [], [], [])
        for window in group:
            whole.words.extend(window.words)
            whole.classes.extend(window.classes)
            whole.scores.extend(window.scores)
        yield whole


class StoredSentences(NamedTuple):
    """The arrays of a split, with a row for each sentence."""

    tokens: IndexedArrays
    firsts: IndexedArrays  # the index of each word's first token
    tags: IndexedArrays  # each word's tag as an index into the split's own tags, or IGNORE


class WordWindows(Dataset):
    """One sample for each window of a sentence. Most sentences fit into one window.

    Each word belongs to exactly one window: where two overlap, each takes the half that is nearer to its middle. A
    sample has `positions` [words], where each of its words starts in `src_tokens`, and their classes as `target`
    [words]. It also has `sentence`, and `word_range` [2], the index of its first word and that after its last.

    Args:
        stored: The sentences.
        chosen: The indices of the sentences to use.
        classes: The model's class for each of the split's tags, or IGNORE if it has none, [tags].
        around: The special ids before a window, and those after it.
        longest: The most tokens of a sample.
        overlap: The number of tokens that consecutive windows share; at most half a window is used.
    """

    def __init__(
        self,
        stored: StoredSentences,
        chosen: np.ndarray,
        classes: np.ndarray,
        around: tuple[list[int], list[int]],
        longest: int,
        overlap: int,
    ) -> None:
        self._stored, self._classes, self._around = stored, classes, around
        self._specials = len(around[0]) + len(around[1])
        room = longest - self._specials
        rows = array.array("i")  # sentence, first token, end of the tokens, first word, end of the words
        sizes = zip(chosen.tolist(), stored.tokens.sizes[chosen].tolist(), stored.firsts.sizes[chosen], strict=True)
        for sentence, length, words in sizes:
            if length <= room:
                rows.extend((sentence, 0, length, 0, words))
                continue
            starts = window_starts(length, room, overlap)
            borders = np.array(starts[1:]) + (room - starts.step) // 2
            cuts = [0, *stored.firsts[sentence].searchsorted(borders).tolist(), words]
            for start, (first, end) in zip(starts, itertools.pairwise(cuts), strict=True):
                if first < end:  # a window may lie inside one very long word
                    rows.extend((sentence, start, min(start + room, length), first, end))
        self._rows = np.frombuffer(rows, np.intc).reshape(-1, 5)

    def __len__(self) -> int:
        return len(self._rows)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows[indices].astype(np.int64)
        return np.maximum(rows[:, 2] - rows[:, 1] + self._specials, 1)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        sentence, start, end, first_word, end_word = self._rows[index].tolist()
        opening, closing = self._around
        tokens = [*opening, *self._stored.tokens[sentence][start:end].tolist(), *closing]
        tags = self._stored.tags[sentence][first_word:end_word]
        return {
            "src_tokens": np.array(tokens or [self.pad], np.int64),  # a sample is never empty
            "positions": self._stored.firsts[sentence][first_word:end_word] - start + len(opening),
            "target": np.where(tags == IGNORE, IGNORE, self._classes[tags.clip(0)]),
            "sentence": sentence,
            "word_range": np.array([first_word, end_word]),
        }
