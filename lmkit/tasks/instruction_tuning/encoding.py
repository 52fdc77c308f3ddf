"""Turning the text of a rendered conversation into token ids, and ids back into text.

Only the template may write special tokens. Where a message spells one, `protect` puts an invisible mark into the
spelling. The tokenizer then does not recognise it, and the mark is removed before the text is cut into tokens.
"""

import bisect
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.huggingface import HuggingFaceTokenizer
from lmkit.errors import UserError

MARK = "\ufdd0"  # Unicode reserves this code point for a program's own use
_LINE_BREAK = r"\r\n?|\n"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how added tokens are spelt, as in <|im_end|> or [INST]


def any_of(spellings: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of these texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class ChatEncoder:
    """Encodes a text in which special tokens are spelt out, as a Hugging Face export of the tokenizer does.

    Args:
        tokenizer: The tokenizer.
        template: The chat template's text. Its tags that are symbols of the dictionary are among the `tokens`.

    Attributes:
        tokens: The id of each token that is recognised by its spelling, wherever it stands.
        special: The spellings among those that a message must not turn into tokens.
        line_break: The id of the end-of-sentence token if a line break becomes that token, and otherwise None.
    """

    def __init__(self, tokenizer: Tokenizer, template: str = "") -> None:
        self.tokenizer, dictionary = tokenizer, tokenizer.dictionary
        self.tokens = {dictionary[index]: index for index in dictionary.specials.values()}
        self.line_break = dictionary.specials.get("eos") if tokenizer.special_tokens_around is None else None
        # The tokenizer never gives these tokens, so the text is cut at them. It does find added tokens.
        self._separator = any_of(self.tokens) if self.line_break is None else f"{any_of(self.tokens)}|{_LINE_BREAK}"
        self.special = set(self.tokens)
        self.tokens |= {tag: dictionary.index(tag) for tag in _TAG.findall(template) if tag in dictionary}

    def protect(self, text: str) -> str:
        """Return a message's text with a mark in each spelling of a special token, so that it stays text."""
        if MARK in text:
            raise UserError("a message holds U+FDD0, which is no character. Remove it.")
        return self._spelling.sub(lambda match: match.group()[0] + MARK + match.group()[1:], text)

    @functools.cached_property
    def _spelling(self) -> re.Pattern[str]:
        return re.compile(any_of(self.special))

    def encode(self, text: str, places: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        """Return the ids of a text, and for each of the ascending character `places` the first token not before it."""
        ids: list[int] = []
        found: list[int] = []
        start = 0
        for match in [*re.finditer(self._separator, text), None]:
            end = match.start() if match else len(text)
            plain = self._plain(text[start:end])
            for place in places[len(found) : bisect.bisect_right(places, end)]:
                shared = os.path.commonprefix([plain, self._plain(text[start:place])])  # noqa: RUF071
                found.append(len(ids) + len(shared))
            ids += plain
            if match:
                ids.append(self.tokens.get(match.group(), self.line_break or 0))
                start = match.end()
        return ids, found

    def _plain(self, text: str) -> list[int]:
        """Return the ids of a line's text. A marked spelling that the tokenizer takes for its token is unknown."""
        ids = self.tokenizer.encode(text.replace(MARK, "")) if text else []
        if MARK not in text:
            return ids
        for spelling, index in self.tokens.items():
            # The same line may have the template's own token, so the occurrences are paired in order.
            pattern = f"{re.escape(spelling[0])}{MARK}?{re.escape(spelling[1:])}"
            places = [place for place, each in enumerate(ids) if each == index]
            for place, written in zip(places, re.findall(pattern, text), strict=False):
                if MARK in written:
                    ids[place] = self._unknown
        return ids

    @property
    def _unknown(self) -> int:
        return self.tokenizer.dictionary.special("unk")

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of ids, with the spellings of any special tokens."""
        return "".join(
            "\n" * len(list(run)) if is_break else self._decode_line(list(run))
            for is_break, run in itertools.groupby(ids, lambda index: index == self.line_break)
        )

    def _decode_line(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)


class _HuggingFaceEncoder(ChatEncoder):
    """Encodes the whole text at once with a Hugging Face tokenizer, as `apply_chat_template` does."""

    tokenizer: HuggingFaceTokenizer

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        super().__init__(tokenizer)
        added = tokenizer.backend.get_added_tokens_decoder()
        self.tokens = {token.content: index for index, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        if tokenizer.encode("\n") == [tokenizer.dictionary.specials.get("eos")]:  # an export of lmkit's own tokenizer
            self.line_break = tokenizer.dictionary.special("eos")

    def encode(self, text: str, places: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        backend = self._unmarking_backend if MARK in text else self.tokenizer.backend
        encoding = backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if MARK in text:
            special = {self.tokens[spelling] for spelling in self.special}
            for number, (start, end) in enumerate(offsets):
                if ids[number] in special and MARK in text[start:end]:  # the vocabulary has the spelling as one piece
                    ids[number] = self._unknown
        # A token that covers no character, such as a space that the tokenizer has added, belongs to the next one.
        found = [bisect.bisect_right(offsets, place, key=lambda span: max(span[1], span[0] + 1)) for place in places]
        return ids, found

    @functools.cached_property
    def _unmarking_backend(self) -> Any:
        """A copy of the tokenizer that removes the marks once it has found the special tokens."""
        import tokenizers

        description = json.loads(self.tokenizer.backend.to_str())
        for token in description["added_tokens"]:
            # The normalizer of an export of lmkit's own tokenizer must see whole lines, and writes their end token.
            if token["content"] in self.special and self.line_break is None:
                token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}]
        if description["normalizer"]:
            steps.append(description["normalizer"])
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(description))

    def _decode_line(self, ids: list[int]) -> str:
        text = self.tokenizer.decode(ids)
        return text if self.line_break is None else text.removeprefix(" ")  # such a tokenizer adds it to each line


def encoder_for(tokenizer: Tokenizer, template: str = "") -> ChatEncoder:
    """Return the encoder of conversations for a tokenizer and the text of its chat template."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return _HuggingFaceEncoder(tokenizer)
    return ChatEncoder(tokenizer, template)
