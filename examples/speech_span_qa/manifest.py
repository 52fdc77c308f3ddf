"""Reading manifests, which list each question's audio file, its passage's audio files and its answers' times."""

import dataclasses
import hashlib
import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import lmkit

from .audio import SUFFIXES, BadAudio, read_file
from .extraction import Recording
from .store import number_of
from .timing import Interval, is_inside

MOST_NAMED = 1000  # the most problems of each kind that a message lists
_QUESTION = ("question", "questionaudio", "questionaudiopath")
_PASSAGE = ("passage", "passageaudio", "passageaudiopath", "context", "contextaudio", "segments")
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


@dataclasses.dataclass
class Entry:
    """One question of a manifest. Its answers are in seconds from the start of the passage."""

    id: str
    question: Recording
    passage: Recording
    answers: list[Interval]


class ManifestReader:
    """Reads manifests, and decodes each audio file once, so that all `problems` are found before the slow work."""

    def __init__(self, cfg: lmkit.TableConfig) -> None:
        self.problems, self._cfg = lmkit.Findings(MOST_NAMED), cfg
        self._files: dict[Path, tuple[float, str] | None] = {}

    def asked(self, files: Sequence[lmkit.TextFile], questions: Sequence[str], answers: str) -> list[Entry]:
        """Return the questions of `lmkit-predict`'s input.

        With `questions`, the audio files of `--question`, the input `files` are one passage. Otherwise they are
        manifests, and `answers` is as in `entries`.
        """
        for name in questions:
            is_text = " " in name and not name.lower().endswith(SUFFIXES)
            if is_text and not os.path.exists(name):  # noqa: PTH110  # `Path.exists` fails on a very long name
                raise lmkit.UserError(f"--question {name!r} is no file. Give a recording of the spoken question.")
        if questions:
            passage = self.recording([file.path for file in files])
            asked = {Path(name).expanduser(): self.recording([Path(name).expanduser()]) for name in questions}
            return [Entry(path.stem, question, passage, []) for path, question in asked.items() if question and passage]
        if files[0].name.lower().endswith(SUFFIXES):
            raise lmkit.UserError(f"{files[0].name} is audio. Add --question FILE to ask about it.")
        return self.entries(files, answers)

    def entries(self, files: Sequence[lmkit.TextFile], answers: str) -> list[Entry]:
        """Return the questions in the manifests. Rows with the same id and audio are merged into one question.

        `answers` says whether a row's answer is "required", "optional" or "unused".
        """
        found: dict[tuple[str, Recording, Recording], Entry] = {}
        for file in files:
            table = lmkit.read_table(file, lambda columns: bool(set(_QUESTION) & set(columns)), self._cfg)
            columns = [[name for name in reversed(names) if name in table.columns] for names in (_QUESTION, _PASSAGE)]
            if not all(columns):
                raise lmkit.UserError(f"{file.name} needs the columns question and passage, which name audio files.")
            with lmkit.progress_bar(f"Checking {file.name}", len(table.rows)) as advance:
                for line, row in table.rows:
                    where, home = f"{file.name}, line {line}", Path(file.name).parent
                    question, passage = (self.recording(_paths(row.get(names[0]), home, where)) for names in columns)
                    times = self._answers(row, passage, where, answers) if passage and answers != "unused" else []
                    if question and passage and times is not None:
                        name = row.get("id", row.get("questionid"))
                        key = (str(len(found) if name in (None, "") else name), question, passage)
                        found.setdefault(key, Entry(*key, [])).answers += times
                    advance(1)
        return list(found.values())

    def recording(self, paths: Sequence[Path]) -> Recording | None:
        """Return the recording that consists of these files, or None if one of them is faulty."""
        files = [found for path in paths if (found := self._file(path))]
        if len(files) < len(paths):
            return None
        lengths, digests = zip(*files, strict=True)
        return Recording(tuple(path.resolve() for path in paths), lengths, " ".join(digests))

    def _file(self, path: Path) -> tuple[float, str] | None:
        """Return an audio file's length in seconds and a hash of its samples, or None if it is faulty."""
        if path not in self._files:
            try:
                wave, rate = read_file(path)
                self._files[path] = len(wave) / rate, f"{rate}:{hashlib.sha256(wave.tobytes()).hexdigest()[:32]}"
            except BadAudio as error:
                self._files[path] = None
                self.problems.add(error.kind, error.where)
        return self._files[path]

    def _answers(self, row: Mapping[str, Any], passage: Recording, where: str, need: str) -> list[Interval] | None:
        """Return a row's answers in seconds from the start of the passage, or None if the row is faulty."""
        written = row.get("answers") or [row]
        times = []
        for answer in written if isinstance(written, list) else [written]:
            answer = dict(zip(("start", "end"), answer, strict=False)) if isinstance(answer, list) else answer
            answer = answer if isinstance(answer, dict) else {"start": answer}
            given = [answer.get(key, answer.get(f"answer{key}")) for key in ("start", "end")]
            if given[0] in (None, "") and given[1] in (None, "") and need == "optional":
                continue
            start, end = map(number_of, given)
            segment = answer.get("segment", row.get("segment"))
            segment = 0.0 if segment in (None, "") else number_of(segment)
            if math.isnan(start + end) or segment not in range(len(passage.lengths)):
                self.problems.add("answers without a start and an end in seconds, or with an unknown segment", where)
                return None
            before = sum(passage.lengths[: int(segment)])
            if start < 0 or not is_inside((before + start, before + end), passage.seconds):
                found = (
                    f"{before + start:g} to {before + end:g} of the {passage.seconds:.2f} s of {passage.paths[0].name}"
                )
                self.problems.add("answers outside their passage", f"{where}: {found}")
                return None
            times.append((before + start, before + end))
        return times


def report_problems(problems: lmkit.Findings, bad_records: str, counts: Mapping[str, int]) -> None:
    """Raise or warn about the `problems`, as `--bad-records` says. Refuse an input of `counts` without questions."""
    if problems and bad_records == "error":
        raise lmkit.UserError(f"Some input cannot be used:{problems}\nMend it, or add --bad-records skip.")
    problems.report(lmkit.warn, "Left out, with their questions")
    for name, count in counts.items():
        if not count:
            raise lmkit.UserError(f"No question of {name} is left.")


def _paths(value: Any, home: Path, where: str) -> list[Path]:
    """Return the audio files that a cell names, as a list or separated by `|`, relative to the folder `home`."""
    names = value if isinstance(value, list) and value else lmkit.checked_text(value, f"{where}: a file").split("|")
    texts = [lmkit.checked_text(name, f"{where}: a file").strip().replace("\\", "/") for name in names]
    if not all(texts) or any("\0" in text or len(text) > 1024 for text in texts):
        raise lmkit.UserError(f"{where}: the question and the passage must each name an audio file.")
    return [_as_on_disk(home, text) for text in texts]


def _as_on_disk(home: Path, name: str) -> Path:
    """Return the path in the Unicode form that exists. macOS stores an accent as a separate character."""
    spellings = [home / spelt for spelt in (name, *(unicodedata.normalize(form, name) for form in _FORMS))]
    return next(filter(os.path.exists, spellings), spellings[0])
