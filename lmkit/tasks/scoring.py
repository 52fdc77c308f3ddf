"""The figures of classification, regression and question answering, as their benchmarks define them."""

import collections
import re
import string
from collections.abc import Sequence

import numpy as np

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def class_figures(labels: np.ndarray, guesses: np.ndarray, classes: int, positive: int = 1) -> dict[str, float]:
    """F1 in percent, of the `positive` class if there are two and else averaged over the classes, and Matthews's r."""
    true, guessed, right = (
        np.bincount(ids, minlength=classes).astype(float) for ids in (labels, guesses, labels[labels == guesses])
    )
    f1 = 2 * right / np.maximum(true + guessed, 1)
    spread = np.sqrt((len(labels) ** 2 - guessed @ guessed) * (len(labels) ** 2 - true @ true))
    return {
        "f1": 100 * float(f1[positive] if classes == 2 else f1[true + guessed > 0].mean()),
        "mcc": float((right.sum() * len(labels) - true @ guessed) / spread) if spread else 0.0,
    }


def regression_figures(labels: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    return {
        "mse": float(np.mean((labels - guesses) ** 2)),
        "pearson": _correlation(labels, guesses),
        "spearman": _correlation(_ranks(labels), _ranks(guesses)),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]


def answer_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, and no ASCII punctuation or English articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def answer_scores(guess: str, golds: Sequence[str], version_2: bool = False) -> tuple[float, float]:
    """Exact match and F1 against the best of the gold answers, in percent. No golds means "no answer"."""
    words, references = answer_words(guess), [answer_words(gold) for gold in golds]
    references = [reference for reference in references if reference or not version_2] or [[]]

    def f1(reference: list[str]) -> float:
        if not words or not reference:
            return float(words == reference and (version_2 or not golds))
        shared = (collections.Counter(words) & collections.Counter(reference)).total()
        return 2 * shared / (len(words) + len(reference))

    return 100.0 * (words in references), 100 * max(map(f1, references))
