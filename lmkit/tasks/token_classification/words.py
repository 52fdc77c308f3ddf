"""Words and their tokens: splitting raw text into words, and finding the token at which each word starts."""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Sequence

from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.offsets import token_offsets, token_spans
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer

Span = tuple[int, int]  # a start and an end (exclusive), in characters

_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_WORD = re.compile("p|w(?:[wi]*w)?")  # in the letters of `_kind`


@functools.cache
def _kind(character: str) -> str:
    """Return "s" for white space, "p" for a character that is a word alone, "i" for an invisible one, or else "w"."""
    category = unicodedata.category(character)
    if character.isspace():
        return "s"
    if category[0] == "P" or character in string.punctuation or _HAN.match(character):
        return "p"
    return "i" if category in ("Cc", "Cf", "Co") or character == "\ufffd" else "w"


def split_words(text: str, tokenizer: Tokenizer) -> list[Span]:
    """Split raw text into words as BERT does: at white space, and around each punctuation mark and Han character.

    A dictionary of whole words has been made from text that was already split, so its words, such as U.S., stay whole.
    """
    kinds = list(map(_kind, text))
    if isinstance(tokenizer, WhitespaceTokenizer):
        for match in re.finditer(r"\S+", text):
            if match[0] in tokenizer.dictionary:
                kinds[match.start() : match.end()] = "w" * len(match[0])
    return [match.span() for match in _WORD.finditer("".join(kinds))]


def joined(words: Sequence[str]) -> tuple[str, list[Span]]:
    """Return the words with a space between each two, and the span of each word in that text."""
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def encode_words(words: Sequence[str], tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Encode words as running text. Returns the token ids, and the index of each word's first token.

    A word that the tokenizer drops, such as a control character, gets the unknown token, so that it can be tagged.
    """
    text, spans = joined(words)
    ids, offsets = token_offsets(text, tokenizer)
    specials = tokenizer.dictionary.specials
    filled: list[int] = []
    firsts, copied = [], 0  # `copied` counts the tokens of `ids` that are in `filled`
    for first, end in token_spans(text, offsets, spans):
        if first > copied:
            filled += ids[copied:first]
            copied = first
        firsts.append(len(filled))
        if first == end:
            filled.append(specials["unk"] if "unk" in specials else tokenizer.dictionary.special("eos"))
    return filled + ids[copied:], firsts
