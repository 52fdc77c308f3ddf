"""Storing encoded lines, in fairseq's layout or in Megatron's."""

from collections.abc import Iterable

import numpy as np

from lmkit.data.storage.indexed_writer import IndexedWriter
from lmkit.data.tokenizers import EncodedLines


class LineWriter:
    """Stores lines in fairseq's layout: each line is one array that ends in the end-of-sentence token."""

    def __init__(self, writer: IndexedWriter) -> None:
        self.writer = writer

    def add(self, lines: EncodedLines) -> None:
        """Store a chunk of lines."""
        self.writer.add(lines.ids, lines.sizes)

    def add_long_line(self, parts: Iterable[np.ndarray]) -> None:
        """Store one very long line, whose token ids come as several consecutive arrays."""
        self.writer.add([])
        for ids in parts:
            self.writer.extend_last(ids)

    def finish(self) -> None:
        """Complete the output after the last line."""


class DocumentWriter(LineWriter):
    """Stores lines in Megatron's layout: without end tokens, and with a document boundary for each blank line.

    With `append_eod`, the token `eos` is put after each document.
    """

    def __init__(self, writer: IndexedWriter, eos: int, append_eod: bool) -> None:
        super().__init__(writer)
        self.eos, self.append_eod = eos, append_eod
        self.in_document = False

    def add(self, lines: EncodedLines) -> None:
        ends = np.cumsum(lines.sizes) - 1
        is_blank = lines.sizes == 1
        drops_last_token = is_blank | (lines.ids[ends] == self.eos)  # with --keep-newlines a line has no end token
        ids = np.delete(lines.ids, ends[drops_last_token])
        sizes = (lines.sizes - drops_last_token)[~is_blank]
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
