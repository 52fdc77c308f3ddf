"""The `char` tokenizer."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.long_lines import decoded_parts
from lmkit.data.tokenizers.base import JOINS_PREVIOUS, EncodedLines, Tokenizer
from lmkit.data.tokenizers.counted import CountedConfig
from lmkit.registry import register_tokenizer

_LINE_FEED = ord("\n")


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def count_characters(corpus: Corpus) -> dict[str, int]:
    """Return how often each character but the line feed occurs in the corpus."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for chunk in corpus.chunks("Counting characters"):
        for text in decoded_parts(chunk):
            found = np.bincount(_code_points(text))
            counts[: len(found)] += found
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts) if code != _LINE_FEED}


@register_tokenizer("char", dataclass=CountedConfig)
class CharacterTokenizer(Tokenizer):
    """Makes each Unicode character a token, spaces included. A line feed becomes the end-of-sentence token."""

    @classmethod
    def build(cls, cfg: CountedConfig, corpus: Corpus | None, workers: int) -> Self:
        return cls(cfg.dictionary(corpus, count_characters), {})

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        ids = np.full(sys.maxunicode + 1, self.dictionary.special("unk"), np.int32)
        for symbol, index in self.dictionary.indices.items():
            if len(symbol) == 1:
                ids[ord(symbol)] = index
        ids[_LINE_FEED] = self.dictionary.special("eos")
        return ids

    @property
    def is_lossless(self) -> bool:
        return True

    def encode(self, text: str) -> list[int]:
        return [self.dictionary.index(character) for character in text]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        return self.encode(text), [(place, place + 1) for place in range(len(text))]

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        codes = _code_points(chunk.decode())
        ids = self._ids[codes]
        sizes = np.diff(np.flatnonzero(codes == _LINE_FEED), prepend=-1)
        return EncodedLines(ids, sizes, int(np.count_nonzero(ids == self.dictionary.special("unk"))))

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        return self._encode_as_one_line(text.encode() for text in decoded_parts(line))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.dictionary[index] for index in ids)

    def word_joins(self) -> np.ndarray:
        return np.array([0 if symbol.isspace() else JOINS_PREVIOUS for symbol in self.dictionary.symbols], np.uint8)
