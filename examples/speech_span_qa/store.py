"""Writing spoken questions into a data folder, in the format of `span_qa`, whose dataset then reads them."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import lmkit

from .timing import Interval, Units, unit_span

FIRST_UNIT = 5  # the token id of unit 0, as in DUAL


class SpokenQuestion(NamedTuple):
    """A question and its passage as speech units, with the times of its answers."""

    id: str
    question: np.ndarray
    passage: Units
    answers: Sequence[Interval]
    audio: Sequence[str] = ()  # the passage's files


def unit_tokenizer(units: int) -> lmkit.Tokenizer:
    """Return a tokenizer whose symbols are "0", "1", ... for `units` k-means clusters of speech. "0" has the id 5."""
    dictionary = lmkit.Dictionary()
    for symbol in ("madeupword0000", *map(str, range(units))):
        dictionary.add_symbol(symbol)
    return lmkit.WhitespaceTokenizer(dictionary, {})


def number_of(value: Any) -> float:
    """Parse a number with a decimal point or comma. Return NaN if the value is no number."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan


def write_split(out: lmkit.FolderWriter, split: str, questions: Iterable[SpokenQuestion], frame_seconds: float) -> int:
    """Store the questions of a split, and return their number.

    Each passage is stored once, with an end token like a line of text, so that `masked_lm` can train on it too.
    """
    assert out.tokenizer is not None
    closing = out.tokenizer.dictionary.special("eos")
    numbers: dict[bytes, int] = {}
    dtypes = {"": None, ".frames": np.int32, ".question": None, ".span": np.int32, ".answers": np.uint8}
    with contextlib.ExitStack() as stack:
        passages, frames, question_units, spans, answers = (
            stack.enter_context(out.split(split + suffix, dtype)) for suffix, dtype in dtypes.items()
        )
        for each in questions:
            key = hashlib.sha256(np.array(each.passage, np.int64).tobytes()).digest()
            if key not in numbers:
                numbers[key] = len(numbers)
                passages.add(np.append(each.passage.ids + FIRST_UNIT, closing))
                frames.add(each.passage.frames)
            question_units.add(each.question + FIRST_UNIT)
            span = unit_span(each.passage.frames, each.answers[0], frame_seconds) if each.answers else (-1, -1)
            spans.add([numbers[key], *span])
            answers.add(json.dumps({"id": each.id, "answers": each.answers, "audio": each.audio}))
    lmkit.notice(f"{split}: {question_units.count:,} questions on {len(numbers):,} passages of {frames.total:,} units")
    return question_units.count
