"""Multiple choice without a ranking head: the choice that a language model finds likeliest wins."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lmkit.data.datasets.base import IGNORE
from lmkit.distributed.group import Group
from lmkit.errors import UserError
from lmkit.inference.scoring import Scorer
from lmkit.messages import warn
from lmkit.progress import progress_bar
from lmkit.tasks.sentence_ranking.texts import Question, Questions

_QUESTIONS_AT_ONCE = 4096  # on each rank


class ZeroShotRanker:
    """Scores the choices of questions on all ranks.

    Args:
        scorer: This rank's model.
        choice_prefix: What stands between a question's text and each choice.
        group: The ranks that share the work. All must call the same methods.
    """

    def __init__(self, scorer: Scorer, choice_prefix: str, group: Group) -> None:
        self._scorer, self._prefix, self._group = scorer, choice_prefix, group

    def metrics(self, split: str, questions: Questions) -> dict[str, float]:
        """Return the metrics of a split's labelled questions. `loss` is that of a softmax over the choices, in bits."""
        if (questions.labels == IGNORE).all():
            raise UserError(
                f"The split {split!r} has no labels to score against. Give it labels, or use lmkit-predict."
            )
        count = right = right_normalized = ties = 0
        nats = 0.0
        for question, scores in self._scored(split, questions):
            if question.label == IGNORE:
                continue
            count += 1
            right += int(scores.argmax() == question.label)
            right_normalized += int(_per_character(scores, question).argmax() == question.label)
            ties += int(np.count_nonzero(scores == scores.max()) > 1)
            nats += float(np.logaddexp.reduce(scores) - scores[question.label])
        if ties:
            warn(
                f"{split}: in {ties:,} of {count:,} examples the best choices have equal scores, as when they differ "
                "only in words that the model does not know. The first of them is taken, which may flatter the model."
            )
        return {
            "loss": nats / count / math.log(2),
            "loss_nats": nats / count,
            "nsentences": count,
            "accuracy": 100 * right / count,
            "accuracy_norm": 100 * right_normalized / count,
        }

    def predictions(self, questions: Questions) -> Iterator[dict[str, Any]]:
        """Yield the rows of `lmkit-predict`."""
        for question, scores in self._scored("Predicting", questions):
            yield {
                "id": question.id,
                "label": int(scores.argmax()),
                "probabilities": np.exp(scores - np.logaddexp.reduce(scores)).tolist(),
                "log_probabilities": scores.tolist(),
            }

    def _scored(self, title: str, questions: Questions) -> Iterator[tuple[Question, np.ndarray]]:
        """Yield every question with its choices' log-probabilities, in order, on every rank."""
        rank, size = self._group.rank, self._group.size
        with progress_bar(title, len(questions)) as advance:
            for first in range(0, len(questions), _QUESTIONS_AT_ONCE * size):
                end = min(first + _QUESTIONS_AT_ONCE * size, len(questions))
                part = [questions[index] for index in range(first, end)]
                pairs = [(each.text, self._prefix + choice) for each in part[rank::size] for choice in each.choices]
                share = len(part) / max(len(pairs), 1)
                own = self._scorer.score(pairs, lambda done, share=share: advance(done * share))  # type: ignore[misc]
                gathered = self._group.gather(own)
                self._scorer.report_long_texts([score for scores in gathered for score in scores])
                by_rank = [iter(scores) for scores in gathered]
                for number, question in enumerate(part):
                    yield question, np.array([next(by_rank[number % size]).log_probability for _ in question.choices])


def _per_character(scores: np.ndarray, question: Question) -> np.ndarray:
    """Divide each choice's log-probability by its length in characters. An empty choice gets minus infinity."""
    lengths = np.array([len(choice) for choice in question.choices])
    return np.where(lengths > 0, scores / np.maximum(lengths, 1), -np.inf)
