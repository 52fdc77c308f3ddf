"""The figures of classification, regression and question answering, as their benchmarks define them."""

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
    """Split an answer into the units that are scored, after SQuAD's normalisation.

    That is lower case, with no ASCII punctuation and no English articles. In a text that has characters of a script
    without spaces, such as Chinese, each of those is a unit of its own, and all other punctuation goes too.
    """
    text = re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION))
    if _UNSPACED.search(text):
        text = "".join(" " if unicodedata.category(char).startswith("P") else char for char in text)
        text = _UNSPACED.sub(r" \g<0> ", text)
    return text.split()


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
