"""Storing encoded lines, as fairseq does or as Megatron does."""

from collections.abc import Iterable

import numpy as np

from lmkit.data.storage.indexed_writer import IndexedWriter
from lmkit.data.tokenizers import EncodedLines


class LineWriter:
    """Stores each line as a sequence, with its end token."""

    def __init__(self, writer: IndexedWriter) -> None:
        self.writer = writer

    def add(self, lines: EncodedLines) -> None:
        self.writer.add(lines.ids, lines.sizes)

    def add_long_line(self, parts: Iterable[np.ndarray]) -> None:
        """Store one line whose ids come in parts."""
        self.writer.add([])
        for ids in parts:
            self.writer.extend_last(ids)

    def finish(self) -> None:
        """Called after the last line."""


class DocumentWriter(LineWriter):
    """Stores Megatron's layout, which has no end tokens, and marks the end of a document in place of a blank line."""

    def __init__(self, writer: IndexedWriter, eos: int, append_eod: bool) -> None:
        super().__init__(writer)
        self.eos, self.append_eod = eos, append_eod
        self.in_document = False

    def add(self, lines: EncodedLines) -> None:
        ends = np.cumsum(lines.sizes) - 1
        is_blank = lines.sizes == 1
        loses_last = is_blank | (lines.ids[ends] == self.eos)  # with --keep-newlines a line has no end token
        ids = np.delete(lines.ids, ends[loses_last])
        sizes = (lines.sizes - loses_last)[~is_blank]
        ends_document = np.append(is_blank[1:], False)[~is_blank]
        if is_blank[0]:
            self._end_document()
        if self.append_eod:
            ids = np.insert(ids, np.cumsum(sizes)[ends_document], self.eos)
            sizes = sizes + ends_document
        first = self.writer.count
        self.writer.add(ids, sizes)
        self.writer.end_documents(first + 1 + np.flatnonzero(ends_document))
        self.in_document = not is_blank[-1]

    def add_long_line(self, parts: Iterable[np.ndarray]) -> None:
        last = np.zeros(0, np.int32)  # the last id so far is held back, since it may be the end token
        is_blank = True
        for part in parts:
            ids = np.concatenate([last, part])
            ids, last = ids[:-1], ids[-1:]
            if not is_blank:
                self.writer.extend_last(ids)
            elif len(ids):
                self.writer.add(ids)
                is_blank = False
        if is_blank:
            self._end_document()
        else:
            self.writer.extend_last(last[last != self.eos])
            self.in_document = True

    def finish(self) -> None:
        self._end_document()

    def _end_document(self) -> None:
        if self.in_document:
            if self.append_eod:
                self.writer.extend_last([self.eos])
            self.writer.end_documents(self.writer.count)
        self.in_document = False
