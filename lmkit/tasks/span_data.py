"""Preprocessing for span_qa: SQuAD 1.1 and 2.0, MRQA, and flat JSON Lines."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkit.config import option
from lmkit.data.corpus import corpus_of
from lmkit.data.findings import checked_text, listing
from lmkit.data.folder_writer import FolderWriter
from lmkit.data.inputs import FilesConfig, input_files
from lmkit.data.offsets import as_one_line, span_text, token_offsets, token_spans
from lmkit.data.table import json_values, whole_text
from lmkit.data.text import TextFile
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.windows import NO_SPAN
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.scoring import answer_words

NO_ANSWERS = "no_answers.json"  # the asset that says whether "no answer" is an answer in this data


@dataclasses.dataclass
class SpanDataConfig(FilesConfig):
    """Input and output: SQuAD 1.1 or 2.0, MRQA, or JSON Lines with id, question, context and answers"""

    bad_answers: Literal["error", "relocate", "skip"] = option(
        "error", "if answer_start is wrong: stop, take the text's nearest place, or leave the question out"
    )


class Question(NamedTuple):
    where: str
    id: str
    text: str
    context: str
    answers: list[str] | None  # None if they are not given, and empty if there is none
    places: list[tuple[str, int, int]]  # each answer's text with the [start, end) that is claimed for it


def preprocess_questions(cfg: SpanDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    files = input_files(cfg, out.scratch)
    if not files:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    splits = {
        split: [question for file in group for question in read_questions(file)] for split, group in files.items()
    }
    if out.for_predicting:
        splits = {split: [question._replace(answers=None, places=[]) for question in splits[split]] for split in splits}
    splits = {split: _checked(questions, split, cfg.bad_answers) for split, questions in splits.items()}
    texts = dict.fromkeys(text for question in splits.get("train", []) for text in (question.context, question.text))
    tokenizer = make_tokenizer(corpus_of(lambda: texts) if texts else None)
    out.use_tokenizer(tokenizer)
    unanswerable = any(question.answers == [] for questions in splits.values() for question in questions)
    out.add_asset(NO_ANSWERS, json.dumps(unanswerable or out.earlier_assets.get(NO_ANSWERS) == b"true").encode())
    for split, questions in splits.items():
        _write(out, split, questions, tokenizer)


def read_questions(file: TextFile) -> list[Question]:
    questions: list[Question] = []
    for line, value in json_values(whole_text(file), file.name):
        where = f"{file.name}, line {line}"
        try:
            for record, context in _records(value):
                name = record.get("id", record.get("qid", len(questions)))
                where = f"{file.name}, {f'line {line}, ' * (line > 1)}question {name}"
                questions.append(_question(record, context, str(name), where))
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            detail = f"the key {error} is missing" if isinstance(error, KeyError) else "a value is of the wrong kind"
            raise UserError(f"{where}, or what follows it, is not in the layout of SQuAD or MRQA: {detail}.") from None
    if not questions:
        raise UserError(f"{file.name} has no questions.")
    return questions


def _records(value: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each question with its context, at whichever level of SQuAD's tree `value` stands."""
    for node in value if isinstance(value, list) else [value]:
        if "data" in node or "paragraphs" in node:
            yield from _records(node.get("data", node.get("paragraphs")))
        elif "qas" in node:
            yield from ((record, node["context"]) for record in node["qas"])
        elif "header" not in node:
            yield node, node["context"]


def _question(record: dict[str, Any], context: Any, name: str, where: str) -> Question:
    text, context = (
        checked_text(record["question"], f"{where}: the question"),
        checked_text(context, f"{where}: the context"),
    )
    given = [] if record.get("is_impossible") in (True, "true") else record.get("answers")
    if "detected_answers" in record:  # MRQA, whose ends are inclusive
        places = [
            (each["text"], start, end + 1) for each in record["detected_answers"] for start, end in each["char_spans"]
        ]
        return Question(
            where,
            name,
            text.strip(),
            context,
            [str(answer) for answer in given or ()] or [p[0] for p in places],
            places,
        )
    if given is None:
        return Question(where, name, text.strip(), context, None, [])
    pairs = (
        zip(given["text"], given["answer_start"], strict=True)
        if isinstance(given, dict)
        else ((a["text"], a["answer_start"]) for a in given)
    )
    places = [(str(answer), int(start), int(start) + len(str(answer))) for answer, start in pairs]
    return Question(where, name, text.strip(), context, [answer for answer, _, _ in places], places)


def _checked(questions: list[Question], split: str, cure: str) -> list[Question]:
    """Every answer stands where it is said to."""
    kept: list[Question] = []
    problems: list[str] = []
    for question in questions:
        if question.answers is None and not split.startswith("test"):
            raise UserError(f"{question.where} has no answers. Give such a file as --testpref.")
        places = [_located(question, *place, problems) for place in question.places]
        right = [
            place
            for place, claimed in zip(places, question.places, strict=True)
            if place and (cure == "relocate" or place == claimed)
        ]
        if right or not question.places:
            kept.append(question._replace(places=right))
    if problems and cure == "error":
        raise UserError(
            f"Answers are not where they are said to be:{listing(problems)}Mend them, or see --bad-answers."
        )
    if problems:
        warn(
            f"{split}: {len(problems):,} answers were wrong, and {len(questions) - len(kept):,} questions are left "
            f"out:{listing(problems)}"
        )
    if repeated := len(kept) - len({question.id for question in kept}):
        warn(f"{split}: {repeated:,} questions have the id of another. Each is still scored on its own.")
    if not kept:
        raise UserError(f"No question of {split} is left.")
    return kept


def _located(question: Question, answer: str, start: int, end: int, problems: list[str]) -> tuple[str, int, int] | None:
    found = question.context[start:end] if start >= 0 else ""
    # MRQA's spans may differ from their text in case, articles and punctuation.
    if found.strip() and (
        found == answer
        or (end - start != len(answer) and answer_words(found) == answer_words(answer))
        or found.lower() == answer.lower()
    ):
        return answer, start, end
    problems.append(f"{question.where}: at {start} stands {excerpt(found)}, not {excerpt(answer)}")
    starts = [match.start() for match in re.finditer(re.escape(answer), question.context)] if answer.strip() else []
    nearest = min(starts, key=lambda place: abs(place - start), default=None)
    return None if nearest is None else (answer, nearest, nearest + len(answer))


def _token_span(question: Question, offsets: np.ndarray) -> tuple[int, int]:
    spans = token_spans(question.context, offsets, [place[1:] for place in question.places])
    return next(((first, end - 1) for first, end in spans if first < end), NO_SPAN)


def _write(out: FolderWriter, split: str, questions: list[Question], tokenizer: Tokenizer) -> None:
    numbers = {context: number for number, context in enumerate(dict.fromkeys(q.context for q in questions))}
    encoded = [token_offsets(context, tokenizer) for context in numbers]
    spans = [(numbers[q.context], *_token_span(q, encoded[numbers[q.context]][1])) for q in questions]
    out.add_rows(split, (ids for ids, _ in encoded))
    out.add_rows(f"{split}.offsets", (offsets for _, offsets in encoded), np.int32)
    out.add_rows(f"{split}.context", numbers, np.uint8)
    out.add_rows(f"{split}.question", (tokenizer.encode(as_one_line(q.text, tokenizer)) for q in questions))
    out.add_rows(f"{split}.span", spans, np.int32)
    out.add_rows(f"{split}.answers", (json.dumps({"id": q.id, "answers": q.answers}) for q in questions), np.uint8)
    inexact = sum(
        first < 0
        or answer_words(span_text(q.context, encoded[context][1], first, last)[0]) not in map(answer_words, q.answers)
        for q, (context, first, last) in zip(questions, spans, strict=True)
        if q.answers
    )
    unanswerable = sum(q.answers == [] for q in questions)
    counts = f"{len(questions):,} questions on {len(numbers):,} passages, {unanswerable:,} unanswerable"
    notice(f"{split}: {counts}" + f"; {inexact:,} answers start or end inside a token" * bool(inexact))
