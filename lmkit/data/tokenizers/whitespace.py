"""Text that is already tokenized: words as `str.split` finds them, as in fairseq."""

import collections
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from lmkit.data.parallel import threaded_map
from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.long_lines import cut_between_words
from lmkit.data.tokenizers._words import WordTable
from lmkit.data.tokenizers.base import JOINS_NEXT, JOINS_PREVIOUS, EncodedLines, Tokenizer
from lmkit.data.tokenizers.counted import CountedConfig
from lmkit.messages import notice
from lmkit.registry import register_tokenizer


def count_words(corpus: Corpus, workers: int) -> dict[str, int]:
    tables: dict[int, WordTable] = collections.defaultdict(WordTable)  # one for each thread

    def count(chunk: bytes) -> None:
        tables[threading.get_ident()].count(chunk)

    parts = (part for chunk in corpus.chunks("Counting words") for part in cut_between_words(chunk))
    collections.deque(threaded_map(count, parts, workers), maxlen=0)
    total = tables.popitem()[1]
    while tables:
        total.merge(tables.popitem()[1])
    return total.to_dict()


@register_tokenizer("whitespace", dataclass=CountedConfig)
class WhitespaceTokenizer(Tokenizer):
    """For text that is already cut into tokens."""

    @classmethod
    def build(cls, cfg: CountedConfig, corpus: Corpus | None, workers: int) -> Self:
        return cls(cfg.dictionary(corpus, lambda text: count_words(text, workers)), {})

    @functools.cached_property
    def _table(self) -> WordTable:
        return WordTable(self.dictionary.indices)

    def encode(self, text: str) -> list[int]:
        return [self.dictionary.index(word) for word in text.split()]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        return self.encode(text), [word.span() for word in re.finditer(r"\S+", text)]

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        return EncodedLines(*self._table.encode(chunk, self.dictionary.special("unk"), self.dictionary.special("eos")))

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        return self._encode_as_one_line(cut_between_words(line))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.dictionary[index] for index in ids)

    def word_joins(self) -> np.ndarray:
        return joins_by_marks(self.dictionary.symbols)


def joins_by_marks(symbols: Sequence[str], known_mark: str | None = None) -> np.ndarray:
    """Subwords show their convention in the symbols."""
    marks = {
        "\u2581": [JOINS_PREVIOUS * (not symbol.startswith("\u2581")) for symbol in symbols],
        "\u0120": [JOINS_PREVIOUS * (not symbol.startswith("\u0120")) for symbol in symbols],
        "##": [JOINS_PREVIOUS * (symbol.startswith("##") and len(symbol) > 2) for symbol in symbols],
        "@@": [JOINS_NEXT * (symbol.endswith("@@") and len(symbol) > 2) for symbol in symbols],
    }
    for mark in [known_mark] if known_mark else marks:
        if known_mark or sum(mark in symbol for symbol in symbols) > len(symbols) // 20:
            return np.array(marks[mark], np.uint8)
    notice("The dictionary shows no subword marks (\u2581, \u0120, ## or @@), so each token is a whole word.")
    return np.zeros(len(symbols), np.uint8)
