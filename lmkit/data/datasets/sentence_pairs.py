"""BERT's pretraining samples: `[CLS] A [SEP] B [SEP]`, made of consecutive whole sentences."""

from typing import Literal

import numpy as np

from lmkit.data.datasets._sentences import index_runs
from lmkit.data.datasets.base import Item, SeededDataset
from lmkit.data.datasets.masking import Masker
from lmkit.data.dictionary import Dictionary
from lmkit.data.randomness import keys
from lmkit.data.storage.index_cache import shared_index
from lmkit.data.storage.indexed import IndexedArrays

BinaryHead = Literal["sop", "nsp", "none"]
_SEARCHED = 512  # the sentences on each side of a random place among which a false segment B is chosen


class SentencePairs(SeededDataset):
    """BERT's masked samples. Each is made from a run, which is a series of consecutive sentences of one document.

    Args:
        file: The token ids, with one array for each sentence.
        dictionary: Gives the ids of [CLS] (bos), [SEP] (eos) and padding.
        masker: Masks each sample.
        head: What `pair_target` says. With "sop", 1 means that A and B are swapped. With "nsp", 1 means that B is from
            another document. With "none", a sample has one segment and no `pair_target`.
        longest: The most tokens of a sample, special tokens included.
        short_prob: The share of runs that end at a random shorter length.
        key: A random number that decides which runs are short, and how short.

    Attributes:
        room: The most tokens of a sample without its special tokens.
        lone_sentences: The number of documents that are left out because they have only one sentence.
    """

    def __init__(
        self,
        file: IndexedArrays,
        dictionary: Dictionary,
        masker: Masker,
        head: BinaryHead,
        longest: int,
        short_prob: float,
        key: int,
    ) -> None:
        self.file, self.masker, self.head, self.pad = file, masker, head, dictionary.pad
        self.bos, self.eos = dictionary.special("bos"), dictionary.special("eos")
        self.specials = 2 if head == "none" else 3
        self.room, self.documents = longest - self.specials, file.documents()
        self._end_tokens = int(file.has_end_tokens)  # stored after each sentence, and left out of samples
        settings = (self._end_tokens, self.room, short_prob, self.specials - 1, key)

        def index() -> np.ndarray:
            runs, lone = index_runs(np.require(file.sizes, np.int32, ["C", "A"]), self.documents, *settings)
            return np.concatenate([runs, [[lone, 0, 0]]])  # the count is an extra row, so that it is cached too

        self._index = shared_index([file], ("runs", settings), index)
        self.lone_sentences = int(self._index[-1, 0])

    @property
    def runs(self) -> np.ndarray:
        """The sentences that each sample is made from, as an array of shape [samples, 3].

        A row holds the index of the first sentence, the index after the last, and the number of tokens.
        """
        return self._index[:-1]

    def max_size(self) -> int:
        longest = self.room if self.head == "nsp" else int(self.runs[:, 2].max(initial=0))
        return min(longest, self.room) + self.specials

    def __len__(self) -> int:
        return len(self.runs)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return each sample's length. For next-sentence prediction it is an upper bound, as segment B is random."""
        lengths = np.full(len(indices), self.room) if self.head == "nsp" else self.runs[indices, 2]
        return np.minimum(lengths, self.room) + self.specials

    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        draws = keys(seed, epoch, indices[:, None], np.arange(5)).tolist()  # five random numbers for each sample
        items: list[Item] = []
        for index, (mask_key, *segment_draws) in zip(indices.tolist(), draws, strict=True):
            first, second, label = self._segments(index, *segment_draws)
            length, middle = len(first) + len(second) + self.specials, len(first) + 1  # `middle` is the first [SEP]
            tokens, is_special = np.empty(length, np.int64), np.zeros(length, bool)
            tokens[1:middle], tokens[middle + 1 : -1] = first, second
            tokens[0], tokens[middle], tokens[-1] = self.bos, self.eos, self.eos
            is_special[0] = is_special[middle] = is_special[-1] = True
            segments = np.zeros(length, np.int64)
            segments[middle + 1 :] = 1
            source, target = self.masker(tokens, mask_key, is_special, at_least_one=True)
            item = {"src_tokens": source, "src_segments": segments, "target": target}
            items.append(item if self.head == "none" else item | {"pair_target": label})
        return items

    def _segments(self, index: int, pivot: int, coin: int, other: int, cut: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return a sample's segments A and B, and its label, which is 1 if B does not follow A.

        The arguments after `index` are random 64-bit numbers. They choose the sentence at which B starts (`pivot`), the
        label (`coin`), the text from another document (`other`), and where long segments are cropped (`cut`).
        """
        start, end, _ = self.runs[index].tolist()
        middle, label = end, coin & 1
        if self.head != "none":
            non_empty = self._non_empty(start, end)
            middle = int(non_empty[1 + pivot % (len(non_empty) - 1)])
        first, second = self._read(start, middle), self._read(middle, end)
        if label and self.head == "sop":
            first, second = second, first
        elif label and self.head == "nsp":
            second = self._from_other_document(middle, end, other)
        if len(first) + len(second) > self.room:  # crop the longer segment first, at a random offset
            kept = min(len(first), max(self.room // 2, self.room - len(second)))
            first, second = _cropped(first, kept, cut), _cropped(second, self.room - kept, cut >> 32)
        return first, second, label

    def _from_other_document(self, first: int, end: int, draw: int) -> np.ndarray:
        """Return whole sentences of another document, to replace the sentences from `first` up to `end`.

        They come as close to those, in tokens and in sentences, as the text around a random place allows. Otherwise a
        model could tell the label from the segments' lengths alone. `draw` is a random 64-bit number.
        """
        document_ends = self.documents[:, 1]
        own = document_ends.searchsorted(first, "right")
        low, high = self.runs[:, 0].searchsorted(self.documents[own]).tolist()
        place = draw % (len(self) - (high - low))
        run_start, run_end, _ = self.runs[place if place < low else place + high - low].tolist()
        lines = self._non_empty(max(run_start - _SEARCHED, 0), min(run_end + _SEARCHED, int(document_ends[-1])))
        documents = document_ends.searchsorted(lines, "right")

        # The candidates are lines[start:stop]. Like a true B, none starts a document, and each ends within its own.
        replaced = self._non_empty(first, end)
        starts = 1 + np.flatnonzero((documents[1:] == documents[:-1]) & (documents[1:] != own))
        stops = np.minimum(starts + len(replaced), documents.searchsorted(documents[starts], "right"))
        totals = np.concatenate([[0], np.cumsum(self.file.sizes[lines] - self._end_tokens)])
        wanted = (self.file.sizes[replaced] - self._end_tokens).sum()
        errors = np.abs(totals[stops] - totals[starts] - wanted) + len(replaced) - (stops - starts)
        closest = np.flatnonzero(errors == errors.min())
        chosen = closest[(draw >> 40) % len(closest)]
        return self._read(int(lines[starts[chosen]]), int(lines[stops[chosen] - 1]) + 1)

    def _non_empty(self, first: int, end: int) -> np.ndarray:
        """Return the indices of the sentences from `first` up to `end` that have tokens."""
        return first + np.flatnonzero(self.file.sizes[first:end] > self._end_tokens)

    def _read(self, first: int, end: int) -> np.ndarray:
        """Return the tokens of the sentences from `first` up to `end`, without their end tokens."""
        tokens = self.file.read(self.file.start(first), self.file.start(end))
        return tokens[tokens != self.eos] if self._end_tokens else tokens


def _cropped(tokens: np.ndarray, length: int, draw: int) -> np.ndarray:
    start = draw % (max(len(tokens) - length, 0) + 1)
    return tokens[start : start + length]
