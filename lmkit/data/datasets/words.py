"""Which tokens of a sample belong to one word."""

import itertools
import re

import numpy as np

from lmkit.data.tokenizers.base import JOINS_NEXT, JOINS_PREVIOUS, Tokenizer

# Han characters and their punctuation, between which no space shows where a word ends.
_CHINESE = re.compile("(?:##|\u2581)?([\u3001-\u303f\u3400-\u9fff\uf900-\ufaff\uff01-\uff65\U00020000-\U0003134f]+)")


class Words:
    def __init__(self, tokenizer: Tokenizer, segment_chinese: bool) -> None:
        dictionary, joins = tokenizer.dictionary, tokenizer.word_joins()
        self._joins_previous, self._joins_next = (joins & JOINS_PREVIOUS) > 0, (joins & JOINS_NEXT) > 0
        self._is_ordinary = np.ones(len(dictionary), bool)
        self._is_ordinary[list(dictionary.specials.values())] = False
        # Text that was cut at spaces beforehand has its words already.
        segments = segment_chinese and (joins.any() or tokenizer.name != "whitespace")
        found = (_CHINESE.fullmatch(symbol) if segments else None for symbol in dictionary.symbols)
        self._characters = np.array([match[1] if match else " " for match in found], object)
        self._is_chinese = self._characters != " "
        self._lengths = np.array([len(characters) for characters in self._characters])

    def continues(self, tokens: np.ndarray) -> np.ndarray:
        """1 where a token is in the same word as the one before it."""
        continues, ordinary, chinese = self._joins_previous[tokens], self._is_ordinary[tokens], self._is_chinese[tokens]
        continues[1:] |= self._joins_next[tokens[:-1]]
        if chinese.any():
            continues[1:] = np.where(chinese[1:] | chinese[:-1], self._inside_chinese_word(tokens)[1:], continues[1:])
        continues[1:] &= ordinary[1:] & ordinary[:-1]
        return continues.view(np.uint8)

    def _inside_chinese_word(self, tokens: np.ndarray) -> np.ndarray:
        import rjieba

        text, lengths = "".join(self._characters[tokens]), self._lengths[tokens]
        inside = np.ones(len(text) + 1, bool)
        inside[list(itertools.accumulate(map(len, rjieba.cut(text)), initial=0))] = False
        return inside[np.cumsum(lengths) - lengths]
