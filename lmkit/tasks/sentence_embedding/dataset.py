"""Turning texts into the model's inputs, and the dataset of lines, pairs and triplets."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from lmkit.data.datasets.base import Batch, Dataset, Item, pad_rows
from lmkit.data.storage.indexed import IndexedArrays
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.huggingface import HuggingFaceTokenizer
from lmkit.data.tokenizers.offsets import as_one_line


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Return the ids of each text, without special tokens."""
    if isinstance(tokenizer, HuggingFaceTokenizer):  # several times as fast as a call for each text
        return [found.ids for found in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]
    return [tokenizer.encode(as_one_line(text, tokenizer)) for text in texts]


@dataclasses.dataclass
class TextFormat:
    """How a text becomes an input of the model.

    Attributes:
        tokenizer: The model's tokenizer.
        opening: The special ids before a text.
        closing: The special ids after a text.
        max_length: The most tokens of an input, special tokens included.
        prompt: The text that is put before every text.
        lower_case: Whether the prompt and the text are put in lower case.
    """

    tokenizer: Tokenizer
    opening: list[int]
    closing: list[int]
    max_length: int
    prompt: str
    lower_case: bool

    @property
    def room(self) -> int:
        """The most tokens of the prompt and the text together."""
        return self.max_length - len(self.opening) - len(self.closing)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text with the prompt. The two are tokenized together, since a token may span both."""
        texts = [self.prompt + text for text in texts]
        return encode_texts(self.tokenizer, [text.lower() for text in texts] if self.lower_case else texts)

    def input_of(self, ids: list[int]) -> list[int]:
        """Return the ids truncated to fit, with the special tokens. The result is never empty."""
        return self.opening + ids[: self.room] + self.closing or [self.tokenizer.dictionary.pad]

    def net_input(self, inputs: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
        """Return the model's arguments for these results of `input_of`."""
        tokens = pad_rows(inputs, self.tokenizer.dictionary.pad)
        return {"src_tokens": tokens, "src_lengths": np.array([len(ids) for ids in inputs])}


def truncation_message(lengths: np.ndarray, text_format: TextFormat) -> str | None:
    """Return a sentence on how much is cut from texts that have these numbers of tokens, or None if nothing is."""
    cut = np.maximum(lengths - text_format.room, 0)
    if not cut.any():
        return None
    return (
        f"{np.count_nonzero(cut):,} of {len(cut):,} texts are longer than {text_format.max_length} tokens; "
        f"truncating leaves out {cut.sum():,} of all {lengths.sum():,} tokens."
    )


class TextGroups(Dataset):
    """One sample for each line, pair or triplet. In a batch, a sample's texts are consecutive rows of `src_tokens`.

    Args:
        tokens: The ids of every text, sample after sample.
        texts: The same as UTF-8. They are tokenized again if the model has a prompt or wants lower case.
        samples: The number of samples.
        scores: The score of each pair, [samples], or None.
        text_format: How a text becomes an input.
        training: Whether a sample of one text has it twice. The two rows get different dropout, as SimCSE needs.

    Attributes:
        lengths: Each text's tokens before truncation, [samples, texts]. With a prompt, they may be off by a token.
    """

    def __init__(
        self,
        tokens: IndexedArrays,
        texts: IndexedArrays,
        samples: int,
        scores: np.ndarray | None,
        text_format: TextFormat,
        training: bool,
    ) -> None:
        self._tokens, self._texts, self._scores, self._format = tokens, texts, scores, text_format
        self.pad = text_format.tokenizer.dictionary.pad
        self.lengths = tokens.sizes.astype(np.int64).reshape(samples, -1) + len(text_format.encode([""])[0])
        self._copies = 2 if training and self.lengths.shape[1] == 1 else 1

    def __len__(self) -> int:
        return len(self.lengths)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        limit, room = self._format.max_length, self._format.room
        return np.clip(self.lengths[indices] + limit - room, 1, limit).sum(1) * self._copies

    def max_size(self) -> int:
        """Return the length of the longest text, since that is what the model's positions must hold."""
        limit = self._format.max_length
        return min(int(self.lengths.max()) + limit - self._format.room, limit)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        count = self.lengths.shape[1]
        rows = range(index * count, (index + 1) * count)
        if self._format.prompt or self._format.lower_case:
            encoded = self._format.encode([self._texts.text(row) for row in rows])
        else:
            encoded = [self._tokens[row][: self._format.room].tolist() for row in rows]
        item = {"inputs": [self._format.input_of(ids) for ids in encoded] * self._copies}
        return item if self._scores is None else item | {"target": self._scores[index]}

    def collate(self, items: Sequence[Item]) -> Batch:
        batch: Batch = {
            "net_input": self._format.net_input([ids for item in items for ids in item["inputs"]]),
            "hashes": np.array([[_hash(ids) for ids in item["inputs"]] for item in items]),
            "repeats_texts": self._copies > 1,
        }
        if "target" in items[0]:
            batch["target"] = np.array([item["target"] for item in items])
        return batch


def _hash(ids: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(np.array(ids, np.int64).tobytes(), digest_size=7).digest())
