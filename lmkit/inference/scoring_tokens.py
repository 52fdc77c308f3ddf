"""Which token ids stand for a text that is scored, and which for its context."""

from typing import Any, NamedTuple

from lmkit.generation.rules import is_from_transformers
from lmkit.tasks.base import Task


class Encoded(NamedTuple):
    """The ids of a context and of the text that is scored after it. For an encoder-decoder, a source and a target."""

    context: tuple[int, ...]
    text: tuple[int, ...]


class TextEncoder:
    """Encodes texts and their contexts as the model's task does.

    Attributes:
        opening: The special tokens that the task puts before any text.
        closing: Those that it puts after.
        is_line_based: Whether the end token stands for a line break, as with the tokenizers that lmkit trains.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        specials, closing = task.encode(""), task.special_tokens_around[1]
        self.closing = closing if _ends_with(specials, closing) else []
        self.opening = specials[: len(specials) - len(self.closing)]
        self.is_line_based = task.tokenizer.special_tokens_around is None

    def causal(self, context: str, text: str) -> Encoded:
        """Return the ids for a causal model. Those of the context are never empty, and no end token is added."""
        before, own = self.split(context, text)
        return Encoded(tuple(self._opened(before)), tuple(own))

    def prompt(self, context: str) -> list[int]:
        """Return the ids after which a causal model generates."""
        return self._opened(self._ids(context))

    def masked(self, context: str, text: str) -> Encoded:
        """Return the ids for a masked model, without `opening` and `closing`."""
        before, own = self.split(context, text)
        return Encoded(tuple(before), tuple(own))

    def seq2seq(self, source: str, target: str, with_end: bool) -> Encoded:
        """Return the ids for an encoder-decoder. Without `with_end`, the target lacks its final special tokens."""
        task: Any = self._task
        ids = task.encode_target(target)
        if not with_end:
            ids = ids[: len(ids) - len(task.special_tokens_around[1])]
        return Encoded(tuple(task.encode(source)), tuple(ids))

    def split(self, context: str, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of a context and of the text that continues it, without special tokens around them.

        The two are encoded as one string. Spaces at the end of the context count as part of the text, since most
        tokenizers join a space to the next word. If a token would still span the boundary, they are encoded apart.
        """
        if not text:
            return [], []
        whole = self._ids(context + text)
        for kept in dict.fromkeys([context.rstrip(" "), context.rstrip()]):
            before = self._ids(kept) if kept else []
            if whole[: len(before)] == before and len(whole) > len(before):
                return before, whole[len(before) :]
        return self._ids(context), self._ids(text)

    def _ids(self, text: str) -> list[int]:
        if self.is_line_based and self.closing and text.endswith(("\n", "\r")):
            text += "\n"  # such a task takes one final line break for its closing token
        ids = self._task.encode(text)
        return ids[len(self.opening) : len(ids) - len(self.closing)]

    def _opened(self, context: list[int]) -> list[int]:
        """Put `opening` before a context. If both are empty, as with GPT-2, a start token stands for the context."""
        # A chat template writes out the token that a pretrained tokenizer would add.
        if self.is_line_based or context[: len(self.opening)] != self.opening:
            context = self.opening + context
        dictionary = self._task.dictionary
        has_own_start = is_from_transformers(self._task.assets) and "bos" in dictionary.specials
        return context or [dictionary.special("bos" if has_own_start else "eos")]


def _ends_with(ids: list[int], end: list[int]) -> bool:
    return len(ids) >= len(end) and ids[len(ids) - len(end) :] == end
