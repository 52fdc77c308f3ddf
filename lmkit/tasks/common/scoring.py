"""The evaluation metrics of classification, regression and question answering, as their benchmarks define them."""

import collections
import re
import string
import unicodedata
from collections.abc import Sequence

import numpy as np

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
# The Unicode blocks of scripts that put no spaces between words.
_UNSPACED = re.compile(
    "["
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u1950-\u19ff\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"  # the Tai scripts, Balinese, Javanese
    "\u2e80-\u2fdf\u3001-\u312f\u31a0-\u31ff"  # radicals, CJK punctuation, kana, Bopomofo
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff\ua000-\ua4cf"  # Han, Yi
    "\ufe10-\ufe19\ufe30-\ufe6b\uff01-\uff9f"  # vertical and full-width forms, half-width kana
    "]"
)


def classification_metrics(
    labels: np.ndarray, predicted: np.ndarray, classes: int, positive: int = 1
) -> dict[str, float]:
    """Return `f1` in percent and Matthews's correlation `mcc`, given the true and the predicted classes, [samples].

    With two classes, F1 is that of the class `positive`. With more, it is the mean over the classes that occur.
    """
    true_counts = np.bincount(labels, minlength=classes).astype(float)
    predicted_counts = np.bincount(predicted, minlength=classes).astype(float)
    correct_counts = np.bincount(labels[labels == predicted], minlength=classes).astype(float)
    f1 = 2 * correct_counts / np.maximum(true_counts + predicted_counts, 1)
    total = len(labels)
    covariance = correct_counts.sum() * total - true_counts @ predicted_counts
    scale = np.sqrt((total**2 - predicted_counts @ predicted_counts) * (total**2 - true_counts @ true_counts))
    return {
        "f1": 100 * float(f1[positive] if classes == 2 else f1[true_counts + predicted_counts > 0].mean()),
        "mcc": float(covariance / scale) if scale else 0.0,
    }


def multi_label_metrics(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Return metrics in percent, given which classes are true and which are predicted: booleans, [samples, classes].

    `f1`, `precision` and `recall` are micro-averages. `macro_f1` is the mean over all classes, in which one that is
    neither true nor predicted anywhere counts as 0, as in scikit-learn. `accuracy` is the share of wholly right sets.
    """
    true, guessed, correct = labels.sum(0), predicted.sum(0), (labels & predicted).sum(0)
    shares = {
        "f1": 2 * correct.sum() / max(true.sum() + guessed.sum(), 1),
        "macro_f1": np.mean(2 * correct / np.maximum(true + guessed, 1)),
        "precision": correct.sum() / max(guessed.sum(), 1),
        "recall": correct.sum() / max(true.sum(), 1),
        "accuracy": (labels == predicted).all(1).sum() / max(len(labels), 1),
    }
    return {name: 100 * float(share) for name, share in shares.items()}


def regression_metrics(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Return `mse`, `pearson` and `spearman`, given the true and the predicted numbers, [samples]."""
    return {
        "mse": float(np.mean((labels - predicted) ** 2)),
        "pearson": _correlation(labels, predicted),
        "spearman": _correlation(_ranks(labels), _ranks(predicted)),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either array is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank, from 1. Equal values get the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]


def answer_words(text: str) -> list[str]:
    """Normalise an answer as SQuAD's evaluation does, and split it into the words that are scored.

    The text is put in lower case, and loses ASCII punctuation and English articles. In a script without spaces, such as
    Chinese, each character counts as a word, and all other punctuation is removed too.
    """
    text = re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION))
    if _UNSPACED.search(text):
        text = "".join(" " if unicodedata.category(char).startswith("P") else char for char in text)
        text = _UNSPACED.sub(r" \g<0> ", text)
    return text.split()


def answer_scores(guess: str, golds: Sequence[str], version_2: bool = False) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 of a predicted answer, in percent, against the best-matching gold answer.

    Args:
        guess: The predicted answer. An empty string means "no answer".
        golds: The correct answers. If there are none, only "no answer" is correct.
        version_2: Score as SQuAD 2.0 does, which ignores gold answers that are empty after normalisation.
    """
    words, references = answer_words(guess), [answer_words(gold) for gold in golds]
    if version_2:
        references = [reference for reference in references if reference]
    if not references:
        references = [[]]  # "no answer"

    def f1(reference: list[str]) -> float:
        if not words or not reference:
            return float(words == reference and (version_2 or not golds))
        shared = (collections.Counter(words) & collections.Counter(reference)).total()
        return 2 * shared / (len(words) + len(reference))

    exact_match = 100.0 if words in references else 0.0
    return exact_match, 100 * max(map(f1, references))
