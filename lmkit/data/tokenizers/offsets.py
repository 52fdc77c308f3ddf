"""Converting between the character positions of a text and its token positions."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from lmkit.data.tokenizers import Tokenizer


def as_one_line(text: str, tokenizer: Tokenizer) -> str:
    """Replace each line break by a space, since tokenizers that lmkit trains have no token for it.

    For a pretrained tokenizer, the text is returned unchanged.
    """
    return text if tokenizer.special_tokens_around is not None else text.replace("\n", " ").replace("\r", " ")


def token_offsets(text: str, tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    """Encode a text, and find the characters that each token covers.

    Accents that the tokenizer strips from the end of a word count as part of the word's last token.

    Args:
        text: The text, which may have line breaks.
        tokenizer: A tokenizer that implements `encode_with_offsets`.

    Returns:
        The token ids, and each token's start and end (exclusive) in the text, [tokens, 2].
    """
    ids, pairs = tokenizer.encode_with_offsets(as_one_line(text, tokenizer))
    offsets = np.array(pairs, np.int64).reshape(-1, 2)
    if text.isascii():
        return ids, offsets
    for number in range(len(ids)):
        limit = offsets[number + 1, 0] if number + 1 < len(ids) else len(text)
        while offsets[number, 1] < limit and unicodedata.category(text[offsets[number, 1]]) in ("Mn", "Me", "Mc"):
            offsets[number, 1] += 1
    return ids, offsets


def span_text(context: str, offsets: np.ndarray, first: int, last: int) -> tuple[str, int]:
    """Return the original text of a span of tokens, without white space around it, and its start in the context.

    Args:
        context: The text that was encoded.
        offsets: Each token's start and end in `context`, [tokens, 2], from `token_offsets`.
        first: The span's first token.
        last: The span's last token, inclusive.
    """
    text = context[offsets[first, 0] : offsets[last, 1]]
    return text.strip(), int(offsets[first, 0]) + len(text) - len(text.lstrip())


def token_spans(text: str, offsets: np.ndarray, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Convert spans of characters into spans of tokens.

    Args:
        text: The text that was encoded.
        offsets: Each token's start and end in `text`, [tokens, 2], from `token_offsets`.
        spans: The start and the end (exclusive) of each span, in characters.

    Returns:
        For each span, the first token that it overlaps and the token after the last. The two are equal if it overlaps
            none.
    """
    span_texts = [(start, text[start:end]) for start, end in spans]
    starts = [start + len(part) - len(part.lstrip()) for start, part in span_texts]
    ends = [start + len(part.rstrip()) for start, part in span_texts]
    # A token that covers no character, such as the first byte of one, counts for the character at its position.
    token_ends = np.maximum.accumulate(np.maximum(offsets[:, 1], offsets[:, 0] + 1))
    firsts, lasts = token_ends.searchsorted(starts, "right").tolist(), offsets[:, 0].searchsorted(ends).tolist()
    return [
        (first, max(last, first) if start < end else first)
        for first, last, start, end in zip(firsts, lasts, starts, ends, strict=True)
    ]
