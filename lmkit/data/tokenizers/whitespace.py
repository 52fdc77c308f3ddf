"""The `whitespace` tokenizer, for text that is already tokenized, and the detection of subword marks."""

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

_MARKS = ("\u2581", "\u0120", "##", "@@")


def count_words(corpus: Corpus, workers: int) -> dict[str, int]:
    """Return how often each word occurs in the corpus, counting with `workers` threads."""
    tables: dict[int, WordTable] = collections.defaultdict(WordTable)  # one for each thread

    def count(chunk: bytes) -> None:
        tables[threading.get_ident()].count(chunk)

    parts = (part for chunk in corpus.chunks("Counting words") for part in cut_between_words(chunk))
    for _ in threaded_map(count, parts, workers):
        pass
    total = tables.popitem()[1]
    while tables:
        total.merge(tables.popitem()[1])
    return total.to_dict()


@register_tokenizer("whitespace", dataclass=CountedConfig)
class WhitespaceTokenizer(Tokenizer):
    """Splits text at white space, as `str.split` and fairseq do. It suits text that is already tokenized.

    Args:
        dictionary: The words and their ids.
        files: Pass `{}`, since this tokenizer needs no files.
    """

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
    """Return `Tokenizer.word_joins` for symbols that carry subword marks, as in SentencePiece, GPT-2, BERT or BPE.

    Without `known_mark`, the first mark that more than a twentieth of the symbols have is used.
    """
    common = (mark for mark in _MARKS if sum(mark in symbol for symbol in symbols) > len(symbols) // 20)
    mark = known_mark or next(common, None)
    if mark is None:
        notice("The dictionary shows no subword marks (\u2581, \u0120, ## or @@), so each token is a whole word.")
        return np.zeros(len(symbols), np.uint8)
    if mark == "@@":  # ends a token whose word goes on
        joins = [JOINS_NEXT if symbol.endswith(mark) and symbol != mark else 0 for symbol in symbols]
    elif mark == "##":  # starts a token that continues a word
        joins = [JOINS_PREVIOUS if symbol.startswith(mark) and symbol != mark else 0 for symbol in symbols]
    else:  # starts a token that begins a word
        joins = [0 if symbol.startswith(mark) else JOINS_PREVIOUS for symbol in symbols]
    return np.array(joins, np.uint8)
