"""Reading the data folder of DUAL's authors: CSV files of answers, and a unit file for each passage and question."""

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import lmkit

from .store import SpokenQuestion, number_of
from .timing import FRAME_SECONDS, Interval, Units, interval_of, is_inside

_TABLES = {"train": "train_code_answer.csv", "dev": "dev_code_answer.csv", "test": "test_squad_code_answer.csv"}
_MAX_FILE_BYTES = 64 << 20


class DualSplit:
    """One split of the pre-tokenized speech data that the authors of DUAL, a spoken QA model, have published.

    If `root` has token folders from several speech encoders, the one whose name ends in `suffix` is read.
    """

    def __init__(self, root: Path, name: str, suffix: str | None, cfg: lmkit.TableConfig) -> None:
        self._cfg = cfg
        self.name, self._root = "valid" if name == "dev" else name, root
        self._table, self._hashes = root / _TABLES[name], root / f"{name}-hash2question.json"
        folders = [path for path in sorted(root.glob(f"{name}[-_]*")) if path.is_dir() and any(path.glob("*.code"))]
        chosen = [path for path in folders if not suffix or path.name.endswith(suffix)]
        if len(chosen) != 1:
            found = ", ".join(path.name for path in folders)
            hint = (
                f"Choose among {found} with --unit-folder." if found else f"The authors call it {name}-hubert-128-22."
            )
            raise lmkit.UserError(f"{root} must have one folder of {name}'s .code files, and has {len(chosen)}. {hint}")
        self.folder = chosen[0]

    @classmethod
    def all_in(cls, root: Path, suffix: str | None, cfg: lmkit.TableConfig) -> list["DualSplit"]:
        """Return the splits whose CSV file is in the folder `root`."""
        splits = [cls(root, name, suffix, cfg) for name, table in _TABLES.items() if (root / table).is_file()]
        if not splits:
            raise lmkit.UserError(f"--dual-dir {root} has none of {', '.join(_TABLES.values())}. Check its path.")
        return splits

    @property
    def units(self) -> int | None:
        """The vocabulary size of the speech tokens, such as 128 for the folder train-hubert-128-22, or None."""
        return int(named[1]) if (named := re.search(r"-([1-9]\d{0,3})-\d+$", self.folder.name)) else None

    def questions(self, units: int, problems: lmkit.Findings) -> Iterator[SpokenQuestion]:
        """Yield the split's questions, and note faulty ones in `problems`. Speech token ids must be below `units`."""
        read = functools.lru_cache(256)(functools.partial(self._numbers, problems=problems))
        has_lengths = self.name != "train" or any(self.folder.glob("*.cnt"))
        if not has_lengths:
            lmkit.warn(f"{self.folder} has no .cnt files, so code_start and code_end are the labels.")
        for (name, passage_name, question_name), rows in self._rows(problems).items():
            ids = read(f"{passage_name}.code", units)
            frames = None
            if has_lengths:
                frames = read(f"{passage_name}.cnt", None)
            elif ids is not None:
                frames = np.ones_like(ids)
            question = read(f"{question_name}.code", units) if question_name else None
            if ids is None or frames is None:
                continue
            if len(ids) != len(frames):
                where = f"{self.folder / passage_name}.code has {len(ids):,}, and its .cnt {len(frames):,}"
                problems.add(".code and .cnt of unequal length", where)
                continue
            answers = [self._answer(line, name, row, frames, has_lengths, problems) for line, row in rows]
            if question is not None and any(answers):
                yield SpokenQuestion(name, question, Units(ids, frames), list(dict.fromkeys(filter(None, answers))))

    def _rows(self, problems: lmkit.Findings) -> Mapping[tuple[str, str, str], list[tuple[int, dict[str, Any]]]]:
        """Return the CSV file's (line, row) pairs, grouped by (question id, passage file, question file)."""
        is_test = self.name == "test"
        keys = {"nameid": "name_id"} if is_test else {"hash": "hash", "contextid": "context_id"}
        table = lmkit.read_table(lmkit.TextFile(self._table), lambda columns: set(keys) <= set(columns), self._cfg)
        if missing := [name for key, name in keys.items() if key not in table.columns]:
            header = ", ".join(table.columns)
            raise lmkit.UserError(f"{self._table} has no column {missing[0]}. Its header has: {header}.")
        names = {} if is_test else self._question_names()
        grouped = collections.defaultdict(list)
        for line, row in table.rows:
            if is_test:
                name = row["nameid"].rpartition("-")[0]
                grouped[name, f"{name}-c", f"{name}-q"].append((line, row))
                continue
            if not names.get(row["hash"]):
                problems.add(
                    f"hashes without a question in {self._hashes}", f"{self._table}, line {line}: {row['hash']}"
                )
            grouped[row["hash"], f"context-{row['contextid']}", str(names.get(row["hash"]) or "")].append((line, row))
        return grouped

    def _question_names(self) -> dict[str, Any]:
        values = [value for _, value in lmkit.read_json(lmkit.TextFile(self._hashes))]
        if len(values) != 1 or not isinstance(values[0], dict):
            raise lmkit.UserError(f'{self._hashes} must be one object, as in {{"HASH": "question-0_0_0"}}.')
        return values[0]

    def _numbers(self, name: str, units: int | None, problems: lmkit.Findings) -> np.ndarray | None:
        """Read a file of speech token ids below `units`, or with `units=None` of their lengths in audio frames.

        Returns None if the file is faulty, and notes why in `problems`.
        """
        path = self.folder / name
        if path.parent != self.folder or not path.is_file():
            problems.add("missing unit files", str(path))
            return None
        try:
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES:,} bytes")
            numbers = np.array(lmkit.whole_text(lmkit.TextFile(path)).split(), float)
        except ValueError as error:
            problems.add("unit files that are not numbers", f"{path} ({error})")
            return None
        low, high = (1, 2**31) if units is None else (0, units)
        wrong = numbers[~((numbers >= low) & (numbers < high) & (numbers == numbers.round()))]
        if not len(numbers):
            problems.add("empty unit files", str(path))
        elif len(wrong):
            kind = "run lengths" if units is None else f"units from 0 to {units - 1} (see --units)"
            problems.add(f"files with numbers that are no {kind}", f"{path}: {wrong[0]:g}")
        return numbers.astype(np.int64) if len(numbers) and not len(wrong) else None

    def _answer(
        self, line: int, name: str, row: Mapping[str, Any], frames: np.ndarray, timed: bool, problems: lmkit.Findings
    ) -> Interval | None:
        """Return the start and end, in seconds, of the answer in a CSV row, or None if the row is faulty.

        With `timed`, the row's times are preferred to its token positions, which are off by one.
        """
        start, end, first, last = (number_of(row.get(key)) for key in ("newstart", "newend", "codestart", "codeend"))
        seconds, where = frames.sum() * FRAME_SECONDS, f"{self._table}, line {line} ({name})"
        if timed and not math.isnan(start + end):
            if is_inside((start, end), seconds):
                return start, end
            problems.add("answers outside their passage", f"{where}: {start:g} to {end:g} of {seconds:g} s")
        elif -1 <= first <= last < len(frames) and last >= 0:  # the CSV has -1 for an answer that starts at 0 s
            return interval_of(frames, max(int(first), 0), int(last))
        elif math.isnan(first + last):
            problems.add("rows with neither new_start and new_end nor code_start and code_end", where)
        else:
            problems.add("answers outside their passage", f"{where}: units {first:g} to {last:g} of {len(frames)}")
        return None
