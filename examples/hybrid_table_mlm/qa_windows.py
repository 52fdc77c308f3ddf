"""Cutting a question's table and passages into windows that fit the model. Every token is in some window."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import lmkit

from .evidence import COLUMN, ROW, SEGMENT, TYPES, EvidenceStore, flatten

_SPECIAL_TOKENS = 5  # [CLS], [QUESTION], and a [SEP] after the question, the table and the passage
_CONTEXT_CELL = 20  # the most tokens of a cell that is shown only as context


class Window(NamedTuple):
    """One sample of `table_qa`: a question with a part of its table, and perhaps a part of one passage."""

    question: int
    cells: np.ndarray  # [cells, 3]: each cell's number in the table, and the [first, end) tokens that are shown
    passage: tuple[int, int, int] | None = None  # its index among the question's, and [first, end) tokens


def table_windows(cells: np.ndarray, room: int, overlap: int) -> Iterator[np.ndarray]:
    """Cut a table into windows of at most `room` tokens, each with the header and as many whole rows as fit.

    Each window is an array [cells, 3]: a cell's number in the table, and its [first, end) tokens.
    """
    height, width, _ = cells.shape
    whole = np.concatenate([np.arange(height * width).reshape(height, width, 1), cells[..., :2]], axis=2)
    if _size(whole[0]) > room // 2:  # the header is too long to repeat, so each cell gets only its own heading
        yield from (window for row in whole for window in _long_row(whole[0], row, room, overlap))
        return
    rows, size = [whole[0]], _size(whole[0])
    for row in whole[1:]:
        if size + _size(row) > room and len(rows) > 1:
            yield np.concatenate(rows)
            rows, size = [whole[0]], _size(whole[0])
        if size + _size(row) > room:
            yield from _long_row(whole[0], row, room, overlap)
        else:
            rows, size = [*rows, row], size + _size(row)
    if len(rows) > 1:
        yield np.concatenate(rows)


def _long_row(header: np.ndarray, row: np.ndarray, room: int, overlap: int) -> Iterator[np.ndarray]:
    """Yield windows of consecutive columns of a row that is too long. A cell that is too long is cut up too."""
    is_header = row[0, 0] == 0
    headings = _shortened(header, 0 if is_header else min(_CONTEXT_CELL, room // 4))
    run: list[int] = []
    for column, (number, first, end) in enumerate(row.tolist()):
        if run and _size(headings[[*run, column]]) + _size(row[[*run, column]]) > room:
            yield np.concatenate([headings[run], row[run]])
            run = []
        rest = room - _size(headings[[column]])
        if end - first <= rest:
            run.append(column)
            continue
        for start in lmkit.window_starts(end - first, rest, overlap):
            yield np.array([headings[column], (number, first + start, min(first + start + rest, end))])
    if run and _size(row[run]):
        yield np.concatenate([headings[run], row[run]])


def _context(cells: np.ndarray, row: int, column: int, room: int) -> np.ndarray:
    """Return the table cells to show beside a passage that the cell at (`row`, `column`) links to.

    They are that row and the header, in the nearest columns, cut to `room` tokens in all.
    """
    width = cells.shape[1]
    columns = np.sort(np.abs(np.arange(width) - column).argsort(kind="stable")[: max(room // 4, 1)])
    numbers = (np.unique([0, row])[:, None] * width + columns).ravel()
    whole = np.column_stack([numbers, cells.reshape(-1, 2 + TYPES)[numbers, :2]])
    return next(cut for most in range(_CONTEXT_CELL, -1, -1) if _size(cut := _shortened(whole, most)) <= room)


def _shortened(cells: np.ndarray, most: int) -> np.ndarray:
    """Return the cells cut to at most `most` tokens each."""
    return np.column_stack([cells[:, :2], np.minimum(cells[:, 2], cells[:, 1] + most)])


def _size(cells: np.ndarray) -> int:
    """Return the number of tokens in the cells."""
    return int((cells[:, 2] - cells[:, 1]).sum())


class TableWindows(lmkit.Dataset):
    """The dataset of `table_qa`. A sample is a question with a window of its table, or of a passage and its row.

    Args:
        folder: The data folder.
        split: The name of the split.
        dictionary: The task's dictionary.
        chosen: The numbers of the questions to use.
        limits: The most tokens of a sample, the most of a question, and the overlap of neighbouring windows.
    """

    def __init__(
        self,
        folder: lmkit.DataFolder,
        split: str,
        dictionary: lmkit.Dictionary,
        chosen: Sequence[int],
        limits: tuple[int, int, int],
    ) -> None:
        self._questions, self._records = folder.open(split, len(dictionary)), folder.open(f"{split}.asked")
        self.evidence, self.pad = EvidenceStore(folder, split, len(dictionary)), dictionary.pad
        self._opening, self._question_id, self._closing = (
            dictionary.special(role) for role in ("bos", "question", "eos")
        )
        longest, self._max_question, overlap = limits
        self.windows: list[Window] = []
        for question in chosen:
            record, room = self.record(question), longest - _SPECIAL_TOKENS - self._question_size(question)
            cells = self.evidence[record["table"]].cells
            self.windows += [Window(question, shown) for shown in table_windows(cells, room, overlap)]
            for which, (number, row, column, _) in enumerate(record["passages"]):
                context, length = _context(cells, row, column, room // 3), int(self.evidence.sizes[number])
                rest = room - _size(context)
                starts = lmkit.window_starts(length, rest, overlap)
                self.windows += [Window(question, context, (which, at, min(at + rest, length))) for at in starts]
        self._sizes = np.array([self._window_size(window) for window in self.windows], np.int64)

    def record(self, question: int) -> dict[str, Any]:
        """Return what preprocessing has stored about a question: its id, text, answer, table and passages."""
        return dict(json.loads(self._records.text(question)))

    def __len__(self) -> int:
        return len(self.windows)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self._sizes[indices]

    def _question_size(self, question: int) -> int:
        return min(int(self._questions.sizes[question]), self._max_question)

    def _window_size(self, window: Window) -> int:
        passage = window.passage[2] - window.passage[1] if window.passage else -1
        return self._question_size(window.question) + _size(window.cells) + passage + _SPECIAL_TOKENS

    def source(self, window: Window, record: Mapping[str, Any]) -> tuple[int, np.ndarray]:
        """Return the id of the window's passage, or else of its table, and the window's token positions in it."""
        if window.passage:
            return record["passages"][window.passage[0]][0], np.arange(*window.passage[1:])
        return record["table"], flatten(window.cells[:, 1], window.cells[:, 2] - window.cells[:, 1])

    def item(self, index: int, rng: np.random.Generator) -> Mapping[str, Any]:
        window = self.windows[index]
        record, lengths = self.record(window.question), window.cells[:, 2] - window.cells[:, 1]
        table, (number, places) = self.evidence[record["table"]], self.source(window, record)
        question = [
            self._opening,
            *self._questions[window.question][: self._max_question],
            self._question_id,
            self._closing,
        ]
        tokens, types = np.full(self._sizes[index], self._closing), np.zeros((self._sizes[index], TYPES), np.int64)
        tokens[: len(question)], types[len(question) :, SEGMENT] = question, 1
        at = slice(len(question), len(question) + lengths.sum())
        tokens[at] = table.tokens[flatten(window.cells[:, 1], lengths)]
        types[at] = table.cells.reshape(-1, 2 + TYPES)[window.cells[:, 0], 2:].repeat(lengths, axis=0)
        parts = np.zeros(len(tokens), np.int64)
        if window.passage:
            at, (_, row, column, _) = slice(at.stop + 1, -1), record["passages"][window.passage[0]]
            tokens[at], parts[at] = self.evidence[number].tokens[places], 1
            types[at, ROW], types[at, COLUMN] = table.cells[row, column, 2 + ROW], table.cells[row, column, 2 + COLUMN]
        else:
            parts[at] = (1 + np.arange(len(lengths))).repeat(lengths)
        shown = []  # the first and last position of each occurrence of the answer that is whole in this window
        for evidence, start, end in record["places"]:
            if evidence != number:
                continue
            for first in np.flatnonzero(places == start).tolist():
                if places[first : first + end - start].tolist() == list(range(start, end)):
                    shown.append((at.start + first, at.start + first + end - start - 1))
        target = np.array(shown[rng.integers(len(shown))] if shown else (0, 0))
        item = {"src_tokens": tokens, "src_types": types, "in_passage": parts, "target": target}
        return item | {"example": window.question, "shift": -at.start}
