"""Between the characters of a text and its tokens."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from lmkit.data.tokenizers import Tokenizer


def as_one_line(text: str, tokenizer: Tokenizer) -> str:
    """A tokenizer that was trained here has never seen a newline. The length stays the same."""
    return text if tokenizer.special_tokens_around is not None else text.replace("\n", " ").replace("\r", " ")


def token_offsets(text: str, tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    """The ids, and [tokens, 2] offsets that take in the accents which a tokenizer strips from a word's end."""
    ids, pairs = tokenizer.encode_with_offsets(as_one_line(text, tokenizer))
    offsets = np.array(pairs, np.int64).reshape(-1, 2)
    for number in range(len(ids)) if not text.isascii() else ():
        limit = offsets[number + 1, 0] if number + 1 < len(ids) else len(text)
        while offsets[number, 1] < limit and unicodedata.category(text[offsets[number, 1]]) in ("Mn", "Me", "Mc"):
            offsets[number, 1] += 1
    return ids, offsets


def span_text(context: str, offsets: np.ndarray, first: int, last: int) -> tuple[str, int]:
    """Tokens `first` to `last` as they stand in the context, and where that starts."""
    text = context[offsets[first, 0] : offsets[last, 1]]
    return text.strip(), int(offsets[first, 0]) + len(text) - len(text.lstrip())


def token_spans(text: str, offsets: np.ndarray, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The [first, end) tokens that each [start, end) of characters touches. It is empty if there are none."""
    claimed = [(start, text[start:end]) for start, end in spans]
    starts = [start + len(part) - len(part.lstrip()) for start, part in claimed]
    ends = [start + len(part.rstrip()) for start, part in claimed]
    # A token of no width, such as a character's first byte, belongs to what starts there.
    token_ends = np.maximum.accumulate(np.maximum(offsets[:, 1], offsets[:, 0] + 1))
    firsts, lasts = token_ends.searchsorted(starts, "right").tolist(), offsets[:, 0].searchsorted(ends).tolist()
    return [
        (first, max(last, first) if start < end else first)
        for first, last, start, end in zip(firsts, lasts, starts, ends, strict=True)
    ]
