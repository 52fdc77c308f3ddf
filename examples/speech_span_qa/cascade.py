"""`lmkit-predict --cascade`: a speech recogniser, and then a text reader on its transcripts."""

import dataclasses
import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

import lmkit

from .audio import read_recording
from .clips import clip_paths, write_answer
from .extraction import Recording
from .manifest import Entry, ManifestReader, report_problems
from .recognizer import Recognizer, Word
from .speech_encoder import PRECISION_HELP, Precision
from .timing import interval_scores


@dataclasses.dataclass
class CascadeConfig(lmkit.TableConfig):
    """The two models of the cascade, and its input"""

    recognizer: str = lmkit.option(
        "hf:facebook/wav2vec2-base-960h",
        "the speech recogniser: Whisper or a CTC model such as wav2vec 2.0, as a folder or hf:NAME",
        aliases=("recogniser",),
    )
    path: str = lmkit.option(
        "hf:deepset/roberta-base-squad2",
        "the span_qa model that finds the answer in the transcript: a checkpoint, a Hugging Face folder or hf:NAME",
    )
    speech_precision: Precision = lmkit.option("fp32", PRECISION_HELP)
    question: list[str] = lmkit.option(
        [], "an audio file with a question about the input recording; the flag may be repeated"
    )
    clip: str | None = lmkit.option(
        None, "cut the answer out of the recording into this audio file, or all answers into this folder"
    )
    bad_records: Literal["error", "skip"] = lmkit.option(
        "error",
        "what to do with questions whose audio or answer is missing or faulty: error stops, and skip leaves them out "
        "with a warning",
    )
    encoding: str | None = lmkit.option(
        None, "the text encoding of a manifest that has no byte-order mark (default: UTF-8)"
    )


@lmkit.register_pipeline("cascade", dataclass=CascadeConfig)
def cascade(cfg: CascadeConfig, source: str, common: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Answer spoken questions with a speech recogniser and a text reader, without any training.

    The input is a recording, with --question, or a manifest. If the manifest has answers, they are scored.
    """
    with tempfile.TemporaryDirectory() as scratch:
        entries = _entries(cfg, source, Path(scratch))
        clips = clip_paths(cfg.clip, [entry.id for entry in entries]) if cfg.clip else []
        reader = _Reader(cfg.path, common, Path(scratch))
        recognizer = Recognizer(cfg.recognizer, common.get("cpu", False), cfg.speech_precision)
        transcripts = _transcribe(recognizer, entries)
        answers = reader.answers([(_text(transcripts[e.question]), _text(transcripts[e.passage])) for e in entries])
    rows = [_prediction(entry, answer, transcripts) for entry, answer in zip(entries, answers, strict=True)]
    for entry, row, path in zip(entries, rows, clips, strict=False):
        if row["answer"]:
            write_answer(path, entry.passage.paths, row["start"], row["end"])
            row["clip"] = str(path)
    yield from rows
    if unanswered := [row["id"] for row in rows if not row["answer"]]:
        lmkit.warn(
            f"{len(unanswered):,} questions have no answer, since no word was recognised in the question or in its "
            f"passage. The first is {unanswered[0]}."
        )
    if scored := [row for row in rows if "frame_f1" in row]:
        f1, aos = (np.mean([row[name] for row in scored]) for name in ("frame_f1", "aos"))
        lmkit.notice(f"frame_f1 {f1:.2f} | aos {aos:.2f} | questions {len(scored):,}")


class _Reader:
    """Runs a `span_qa` model on texts. Creating it tries the model, so that a wrong one fails before the slow work."""

    def __init__(self, path: str, common: Mapping[str, Any], scratch: Path) -> None:
        self._options = {**common, "path": path, "task": "span_qa", "no_answer": False}
        self._file = scratch / "transcripts.jsonl"
        lmkit.notice(f"Testing the text model {path} on one made-up question, before transcribing.")
        try:
            self.answers([("what is this", "this is a trial")])
        except lmkit.UserError as error:
            raise lmkit.UserError(
                f"{error}\nWith --cascade, --path must be a span_qa model for text. For a textless one, drop --cascade."
            ) from None

    def answers(self, pairs: Sequence[tuple[str, str]]) -> list[dict[str, Any] | None]:
        """Return the model's prediction for each question and passage, or None if one of the two is empty."""
        records = [
            {"id": str(number), "question": _as_written(question), "context": passage}
            for number, (question, passage) in enumerate(pairs)
            if question and passage
        ]
        self._file.write_text("".join(json.dumps(record) + "\n" for record in records))
        found = {int(row["id"]): row for row in lmkit.predict(self._file, **self._options)} if records else {}
        return [found.get(number) for number in range(len(pairs))]


def _as_written(question: str) -> str:
    """Give a transcribed question the capital and the question mark that a text model has been trained on."""
    return question[0].upper() + question[1:] + ("?" if question[-1].isalnum() else "")


def _entries(cfg: CascadeConfig, source: str, scratch: Path) -> list[Entry]:
    """Read the questions, and check all their audio."""
    files = lmkit.named_files([source], lmkit.FilesConfig(encoding=cfg.encoding), scratch)
    reader = ManifestReader(cfg)
    entries = reader.asked(files, cfg.question, answers="optional")
    report_problems(reader.problems, cfg.bad_records, {source: len(entries)})
    return entries


def _transcribe(recognizer: Recognizer, entries: Sequence[Entry]) -> dict[Recording, list[Word]]:
    """Return the words of every question and passage. A passage with many questions is transcribed once."""
    recordings = dict.fromkeys(each for entry in entries for each in (entry.question, entry.passage))
    seconds = sum(each.seconds for each in recordings)
    lmkit.notice(f"Transcribing {len(recordings):,} recordings, {seconds:,.0f} s.")
    transcripts = {}
    with lmkit.progress_bar("Transcribing", seconds) as advance:
        for recording in recordings:
            transcripts[recording] = recognizer.words(read_recording(recording.paths, recognizer.rate)[0])
            advance(recording.seconds)
    return transcripts


def _text(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def words_between(words: Sequence[Word], start: int, end: int) -> list[Word]:
    """Return the words that overlap the characters from `start` up to `end` of their text, joined by spaces."""
    offsets = itertools.accumulate((len(word.text) + 1 for word in words), initial=0)
    return [word for word, at in zip(words, offsets, strict=False) if at < end and start < at + len(word.text)]


def _prediction(
    entry: Entry, answer: Mapping[str, Any] | None, transcripts: Mapping[Recording, list[Word]]
) -> dict[str, Any]:
    """Turn the reader's answer, a stretch of text, into times. Score them if the question has gold answers."""
    row: dict[str, Any] = {"id": entry.id, "start": 0.0, "end": 0.0, "score": None}
    row |= {"question": _text(transcripts[entry.question]), "answer": ""}
    if answer and answer["answer"]:
        first = answer["answer_start"]
        words = words_between(transcripts[entry.passage], first, first + len(answer["answer"]))
        row |= {"start": words[0].start, "end": words[-1].end, "score": answer["score"], "answer": _text(words)}
    if entry.answers:
        row["frame_f1"], row["aos"] = interval_scores((row["start"], row["end"]), entry.answers)
    return row
