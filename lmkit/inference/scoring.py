"""The log-probabilities of texts under a causal model, a masked model or an encoder-decoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from lmkit.errors import UserError
from lmkit.generation.next_logits import NO_LIMIT, most_positions
from lmkit.inference.scoring_batches import Row, RowScorer
from lmkit.inference.scoring_tokens import Encoded, TextEncoder
from lmkit.inference.text_lists import refuse_table
from lmkit.messages import excerpt, notice
from lmkit.models.base import hooks_of

if TYPE_CHECKING:
    from lmkit.inference.handle import Handle

_TEXTS_AT_ONCE = 16384  # texts are encoded and sorted in groups of this many


class TextScore(NamedTuple):
    """What a model makes of one text."""

    log_probability: float  # in nats
    is_greedy: bool  # each of its tokens is the likeliest at its position
    is_too_long: bool = False  # the model could not read it whole, together with its context


class Scorer:
    """Scores texts with a loaded model.

    Args:
        handle: The model.
        batch_size: The most sequences in a batch, or None for no such limit.
        max_tokens: The most tokens in a batch, or None for the device's default.
        max_length: The most tokens that the model reads at once, or None for all its positions.

    Attributes:
        objective: "causal", "masked" or "seq2seq".
        max_length: The most tokens that the model reads at once.
        encoder: Turns texts into ids.
    """

    def __init__(
        self,
        handle: "Handle",
        batch_size: int | None = None,
        max_tokens: int | None = None,
        max_length: int | None = None,
    ) -> None:
        self._model, self._task = handle.model, handle.task
        self.objective = _objective_of(handle)
        self.encoder = TextEncoder(handle.task)
        positions = most_positions(handle.model, "source")
        if max_length and max_length > positions:
            raise UserError(
                f"The model takes at most {positions} tokens, not {max_length}. "
                "Lower --tokens-per-sample, or the harness's --max-length."
            )
        if positions == NO_LIMIT:
            positions = handle.task.max_positions or NO_LIMIT
        self.max_length = max_length or positions
        if self.max_length <= len(self.encoder.opening) + len(self.encoder.closing):
            raise UserError(f"A length of {self.max_length} leaves no room beside the special tokens. Raise it.")
        vocabulary, pad = len(handle.dictionary), handle.dictionary.pad
        self._rows = RowScorer(handle.model, handle._device, vocabulary, pad, batch_size, max_tokens)

    def score(
        self,
        pairs: Sequence[tuple[str, str]],
        advance: Callable[[float], None] = lambda _: None,
        with_end: bool = False,
    ) -> list[TextScore]:
        """Return the score of each (context, text).

        Args:
            pairs: The contexts and the texts.
            advance: Is called with the number of pairs just scored, for a progress bar.
            with_end: Whether an encoder-decoder's text is a whole target, whose end token is scored too.
        """
        scores: list[TextScore] = []
        for first in range(0, len(pairs), _TEXTS_AT_ONCE):
            encoded = [self._encode(context, text, with_end) for context, text in pairs[first : first + _TEXTS_AT_ONCE]]
            distinct = sorted(set(encoded), key=self._sorting_key)
            found = dict(zip(distinct, self._score_ids(distinct, len(encoded), advance), strict=True))
            scores += [found[each]._replace(is_too_long=self._is_too_long(each)) for each in encoded]
        return scores

    def report_long_texts(self, scores: Sequence[TextScore]) -> None:
        """Print a notice if any of these scores is that of a text which the model could not read whole."""
        if count := sum(score.is_too_long for score in scores):
            notice(
                f"{count:,} of {len(scores):,} texts have more than {self.max_length} tokens with their context. "
                "All their own tokens are scored, each with as much of the rest as its window holds."
            )

    def _encode(self, context: str, text: str, with_end: bool) -> Encoded:
        if self.objective == "causal":
            return self.encoder.causal(context, text)
        if self.objective == "masked":
            return self.encoder.masked(context, text)
        encoded, limit = self.encoder.seq2seq(context, text, with_end), most_positions(self._model, "target")
        if len(encoded.text) > limit:
            raise UserError(
                f"The target {excerpt(text)} has {len(encoded.text):,} tokens, and the model takes at most {limit}. "
                "Split or shorten it."
            )
        return encoded

    def _is_too_long(self, ids: Encoded) -> bool:
        length = len(ids.context) + len(ids.text)
        if self.objective == "causal":
            return length - 1 > self.max_length  # the last token is no input
        if self.objective == "masked":
            return length + len(self.encoder.opening) + len(self.encoder.closing) > self.max_length
        return len(ids.context) > self.max_length

    def _sorting_key(self, ids: Encoded) -> tuple[Any, ...]:
        """Return a key that sorts texts by their tokens if shared prefixes save work, and else by their length."""
        whole = ids.context + ids.text
        return (whole, len(ids.text)) if self._rows.shares_prefixes else (len(whole), ids)

    def _score_ids(self, texts: Sequence[Encoded], work: int, advance: Callable[[float], None]) -> list[TextScore]:
        """Return the texts' scores. The amounts that `advance` gets add up to `work`."""
        rows_of = {"causal": self._causal_rows, "masked": self._masked_rows, "seq2seq": self._seq2seq_rows}
        rows = (row for number, ids in enumerate(texts) if ids.text for row in rows_of[self.objective](number, ids))
        total = sum(len(ids.text) for ids in texts)
        owners, results = [], []  # the results stay on the device, so that the host does not wait for each batch
        for batch in self._rows.batches(rows):
            owners.append(np.repeat([row.text for row in batch], [len(row.targets) for row in batch]))
            results.append(self._rows.score(batch))
            advance(work * len(owners[-1]) / total)
        if not results:
            return [TextScore(0.0, True)] * len(texts)
        log_probs, is_likeliest = (torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True))
        sums = np.bincount(np.concatenate(owners), log_probs, len(texts))
        misses = np.bincount(np.concatenate(owners), ~is_likeliest, len(texts))
        return [TextScore(each, not missed) for each, missed in zip(sums.tolist(), misses.tolist(), strict=True)]

    def _causal_rows(self, number: int, ids: Encoded) -> Iterator[Row]:
        """Yield a row for each `max_length` tokens of the text. Its input is as many tokens before its last target."""
        whole = ids.context + ids.text
        for first in range(len(ids.context), len(whole), self.max_length):
            end = min(first + self.max_length, len(whole))
            tokens = whole[max(end - 1 - self.max_length, 0) : end - 1]
            yield Row(tokens, len(tokens) - (end - first), whole[first:end], number)

    def _masked_rows(self, number: int, ids: Encoded) -> Iterator[Row]:
        """Yield a row for each token of the text, in which it is masked. A long text gives the window around it."""
        opening, closing, dictionary = self.encoder.opening, self.encoder.closing, self._task.dictionary
        whole, room = ids.context + ids.text, self.max_length - len(opening) - len(closing)
        mask = dictionary.special("mask")
        for place in range(len(ids.context), len(whole)):
            if self.encoder.is_line_based and whole[place] == dictionary.special("eos"):
                continue  # training never masks a line's end
            first = max(min(place - room // 2, len(whole) - room), 0)
            tokens = [*opening, *whole[first:place], mask, *whole[place + 1 : first + room], *closing]
            yield Row(tokens, len(opening) + place - first, [whole[place]], number)

    def _seq2seq_rows(self, number: int, ids: Encoded) -> Iterator[Row]:
        """Yield the one row of a source and its target. A long source loses the start of its text."""
        task: Any = self._task
        source, kept = ids.context, len(task.source_special_tokens_around[0])
        if len(source) > self.max_length:
            source = source[:kept] + source[kept - self.max_length :]
        yield Row([task.decoder_start, *ids.text[:-1]], 0, ids.text, number, source)


def _objective_of(handle: "Handle") -> str:
    """Return how the model predicts tokens, or raise a `UserError` if it cannot score texts."""
    if len(handle.models) > 1:
        raise UserError("An ensemble can only generate and translate. Load one of its models to score texts.")
    objective = hooks_of(handle.model).objective or handle.task.objective
    if objective is None:
        raise UserError(
            f"To score texts, lmkit must know how {type(handle.model).__name__} predicts tokens. "
            'Give its class the attribute objective = "causal", "masked" or "seq2seq".'
        )
    if not handle._predicts_tokens(objective):
        raise UserError(
            "Scoring texts needs a language model with its vocabulary head, which a fine-tuned classifier or an "
            "embedding model lacks. Use the pretrained model."
        )
    return objective


def score_texts(handle: "Handle", texts: Any, contexts: Any, batch_size: int | None) -> Any:
    """Check the arguments of `Handle.score`, and return its result."""
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise UserError(f"score: batch_size is {batch_size!r}, but must be a whole number of at least 1.")
    scorer, listed = Scorer(handle, batch_size), _listed(texts, "texts")
    if contexts is None and scorer.objective == "seq2seq":
        raise UserError("An encoder-decoder scores a target given its source. Use score(targets, contexts=sources).")
    if contexts is None or isinstance(contexts, str):
        contexts = [contexts or ""] * len(listed)
    contexts = _listed(contexts, "contexts")
    if len(contexts) != len(listed):
        raise UserError(
            f"score got {len(listed):,} texts and {len(contexts):,} contexts. Give a context for each text, or one "
            "string for all."
        )
    scores = scorer.score(list(zip(contexts, listed, strict=True)), with_end=True)
    scorer.report_long_texts(scores)
    return scores[0].log_probability if isinstance(texts, str) else [each.log_probability for each in scores]


def _listed(texts: Any, argument: str) -> list[str]:
    refuse_table(texts, f"score: {argument}")
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise UserError(
                f"score: {argument} takes a text or a list of texts, and item {number} is {excerpt(repr(text))}."
            )
    return listed
