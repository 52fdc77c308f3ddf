"""Preprocessing for `span_qa`: reading SQuAD 1.1 and 2.0, MRQA, and JSON Lines with one question on each line."""

import array
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.windows import NO_SPAN
from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.readers.json_records import json_records, report_invalid_bytes
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.offsets import as_one_line, span_text, token_offsets, token_spans
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.common.reading import example_id, required_input_files
from lmkit.tasks.common.scoring import answer_words

NO_ANSWERS = "no_answers.json"  # the asset that records whether the data has unanswerable questions
_REMEMBERED_TEXTS = 1 << 17  # a repeated passage is stored once, unless this many other passages come in between


@dataclasses.dataclass
class SpanDataConfig(FilesConfig):
    """Input and output: SQuAD 1.1 or 2.0, MRQA, or JSON Lines with id, question, context and answers."""

    bad_answers: Literal["error", "relocate", "skip"] = option(
        "error",
        "what to do if an answer's text is not at its answer_start: error stops, relocate uses the nearest place "
        "where the text occurs, and skip leaves out the answer, and the question if it has no other",
    )


class Question(NamedTuple):
    """One question with its passage (`context`), as read from a file. `where` is its location, for messages."""

    where: str
    id: str
    text: str
    context: str
    answers: list[str] | None  # the gold answers: None if the file gives none, and empty for an unanswerable question
    places: list[tuple[str, int, int]]  # each answer's text, and its start and end in the context according to the file


class _Split:
    """The usable questions of a split's files. Each iteration reads them again."""

    def __init__(self, name: str, files: list[TextFile], bad_answers: str, predicting: bool) -> None:
        self.name, self.files, self._bad_answers, self._predicting = name, files, bad_answers, predicting
        # The wrong answers, and the number of questions left out, in the last pass.
        self.problems, self.left_out = Findings(), 0

    def __iter__(self) -> Iterator[Question]:
        self.problems, self.left_out = Findings(places=20), 0
        for question in itertools.chain.from_iterable(map(read_questions, self.files)):
            if self._predicting:
                question = question._replace(answers=None, places=[])
            if question.answers is None and not self.name.startswith("test"):
                raise UserError(f"{question.where} has no answers. Give such a file as --testpref.")
            usable = []
            for claimed in question.places:
                place = _located(question, *claimed, self.problems)
                if place and (place == claimed or self._bad_answers == "relocate"):
                    usable.append(place)
            if usable or not question.places:
                yield question._replace(places=usable)
            else:
                self.left_out += 1

    def check(self) -> None:
        """Read all questions once before tokenizing, and report misplaced answers, invalid bytes and repeated ids."""
        ids = array.array("q", (hash(question.id) for question in self))
        for file in self.files:
            report_invalid_bytes(file)
        if self.problems and self._bad_answers == "error":
            raise UserError(
                f"Answers are not where they are said to be:{self.problems}\nMend them, or see --bad-answers."
            )
        wrong = self.problems.counts.total()
        self.problems.report(
            warn, f"{self.name}: {wrong:,} answers were wrong, and {self.left_out:,} questions are left out"
        )
        if not ids:
            raise UserError(f"No question of {self.name} is left.")
        in_order = np.frombuffer(ids, np.int64)
        in_order.sort()
        if repeated := np.count_nonzero(in_order[1:] == in_order[:-1]):
            warn(f"{self.name}: {repeated:,} questions have the id of another. Each is still scored on its own.")


class _TextNumbers:
    """Numbers distinct passages from 0, so that a repeated passage is stored once.

    After `_REMEMBERED_TEXTS` texts it forgets them all, to save memory. A repeat then gets a new number.
    """

    def __init__(self) -> None:
        self.count = 0
        self._numbers: dict[bytes, int] = {}

    def number(self, text: str) -> tuple[int, bool]:
        """Return the index under which a passage is stored, and whether this call has given it a new one."""
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        if digest in self._numbers:
            return self._numbers[digest], False
        if len(self._numbers) == _REMEMBERED_TEXTS:
            self._numbers.clear()
        self._numbers[digest] = self.count
        self.count += 1
        return self.count - 1, True


def preprocess_questions(cfg: SpanDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Check the questions of all splits, and write the data folder."""
    files = required_input_files(cfg, out)
    splits = {name: _Split(name, group, cfg.bad_answers, out.for_predicting) for name, group in files.items()}
    for split in splits.values():
        split.check()

    def training_texts() -> Iterator[str]:
        seen = _TextNumbers()
        for question in splits["train"]:
            yield from (text for text in (question.context, question.text) if seen.number(text)[1])

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    unanswerable = sum(_write(out, split, tokenizer) for split in splits.values())
    had_unanswerable = out.earlier_assets.get(NO_ANSWERS) == b"true" and bool(out.kept_splits(splits))
    out.add_asset(NO_ANSWERS, json.dumps(unanswerable > 0 or had_unanswerable).encode())


def read_questions(file: TextFile) -> Iterator[Question]:
    """Yield the questions of a SQuAD, MRQA or JSON Lines file. Their answers' positions are not yet checked."""
    count = 0
    for line, value in json_records(file):
        where = file.place(line)
        try:
            for record, context in _records(value):
                name = example_id(record.get("id", record.get("qid")), count)
                where = f"{file.place(line)}, question {name}" if line > 1 else f"{file.name}, question {name}"
                count += 1
                yield _question(record, context, name, where)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            detail = f"the key {error} is missing" if isinstance(error, KeyError) else "a value is of the wrong kind"
            raise UserError(f"{where}, or what follows it, is not in the layout of SQuAD or MRQA: {detail}.") from None
    if not count:
        raise UserError(f"{file.name} has no questions.")


def _records(value: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each question's JSON object with its passage, from a SQuAD file, article, paragraph or question."""
    for node in value if isinstance(value, list) else [value]:
        if "data" in node or "paragraphs" in node:
            yield from _records(node.get("data", node.get("paragraphs")))
        elif "qas" in node:
            yield from ((record, node["context"]) for record in node["qas"])
        elif "header" not in node:
            yield node, node["context"]


def _question(record: dict[str, Any], context: Any, name: str, where: str) -> Question:
    """Convert a question's JSON object and its passage (`context`) into a `Question` with the id `name`."""
    text = checked_text(record["question"], f"{where}: the question").strip()
    context = checked_text(context, f"{where}: the context")
    given = [] if record.get("is_impossible") in (True, "true") else record.get("answers")
    if "detected_answers" in record:  # MRQA, whose ends are inclusive
        places = [
            (each["text"], start, end + 1) for each in record["detected_answers"] for start, end in each["char_spans"]
        ]
        answers = [str(answer) for answer in given or ()] or [answer for answer, _, _ in places]
        return Question(where, name, text, context, answers, places)
    if given is None:
        return Question(where, name, text, context, None, [])
    if isinstance(given, dict):  # Hugging Face's layout, with a list for each key
        pairs = list(zip(given["text"], given["answer_start"], strict=True))
    else:
        pairs = [(answer["text"], answer["answer_start"]) for answer in given]
    places = [(str(answer), int(start), int(start) + len(str(answer))) for answer, start in pairs]
    return Question(where, name, text, context, [answer for answer, _, _ in places], places)


def _located(question: Question, answer: str, start: int, end: int, problems: Findings) -> tuple[str, int, int] | None:
    """Return an answer with its true start and end in the context, or None if the context lacks it.

    If the answer is not at `start`, that is added to `problems`, and its nearest occurrence is returned.
    """
    found = question.context[start:end] if start >= 0 else ""
    # MRQA's spans may differ from their text in case, articles and punctuation.
    has_same_words = end - start != len(answer) and answer_words(found) == answer_words(answer)
    if found.strip() and (found.lower() == answer.lower() or has_same_words):
        return answer, start, end
    problems.add("a wrong start", f"{question.where}: at {start} stands {excerpt(found)}, not {excerpt(answer)}")
    starts = [match.start() for match in re.finditer(re.escape(answer), question.context)] if answer.strip() else []
    nearest = min(starts, key=lambda place: abs(place - start), default=None)
    return None if nearest is None else (answer, nearest, nearest + len(answer))


def _token_span(question: Question, offsets: np.ndarray) -> tuple[int, int]:
    """Return the first and the last token of the question's first answer that covers any token, or NO_SPAN."""
    spans = token_spans(question.context, offsets, [place[1:] for place in question.places])
    return next(((first, end - 1) for first, end in spans if first < end), NO_SPAN)


def _write(out: FolderWriter, split: _Split, tokenizer: Tokenizer) -> int:
    """Encode and store a split, and report on it. Returns the number of its unanswerable questions."""
    sides = {"offsets": np.int32, "context": np.uint8, "question": None, "span": np.int32, "answers": np.uint8}
    arrays = {split.name: None} | {f"{split.name}.{name}": dtype for name, dtype in sides.items()}
    numbering, context, offsets = _TextNumbers(), None, np.zeros((0, 2))
    count = unanswerable = inexact = 0
    with row_writers(out, arrays) as (passages, all_offsets, contexts, questions, spans, answers):
        for question in split:
            if question.context != context:
                context = question.context
                ids, offsets = token_offsets(context, tokenizer)
                passage, is_new = numbering.number(context)
                if is_new:
                    passages.add(ids)
                    all_offsets.add(offsets.reshape(-1).tolist())
                    contexts.add(context)
            first, last = _token_span(question, offsets)
            questions.add(tokenizer.encode(as_one_line(question.text, tokenizer)))
            spans.add([passage, first, last])
            answers.add(json.dumps({"id": question.id, "answers": question.answers}))
            count += 1
            if question.answers:
                golds = map(answer_words, question.answers)
                if first < 0 or answer_words(span_text(context, offsets, first, last)[0]) not in golds:
                    inexact += 1
            elif question.answers is not None:
                unanswerable += 1
    summary = f"{split.name}: {count:,} questions on {numbering.count:,} passages, {unanswerable:,} unanswerable"
    notice(f"{summary}; {inexact:,} answers start or end inside a token" if inexact else summary)
    return unanswerable
