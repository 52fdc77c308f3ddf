"""Writing a split and its side arrays, such as labels and ids, together, one example at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.indexed_writer import IndexedWriter

_BUFFERED_VALUES = 1 << 16


class RowWriter:
    """Buffers rows and writes many at once, which is several times as fast as writing each by itself."""

    def __init__(self, writer: IndexedWriter) -> None:
        self._writer = writer
        self._rows: list[Sequence[Any]] = []
        self._size = 0

    def add(self, row: Sequence[float] | str) -> None:
        """Append a row of numbers, or a string if the array's type is uint8."""
        self._rows.append(row.encode(errors="surrogatepass") if isinstance(row, str) else row)
        self._size += len(row) + 1
        if self._size > _BUFFERED_VALUES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered rows."""
        values = np.array(list(itertools.chain.from_iterable(self._rows)))
        self._writer.add(values, [len(row) for row in self._rows])
        self._rows, self._size = [], 0


@contextlib.contextmanager
def row_writers(out: FolderWriter, dtypes: Mapping[str, DTypeLike | None]) -> Iterator[list[RowWriter]]:
    """Open a writer for each named array, in the order given. The dtype None means token ids."""
    with contextlib.ExitStack() as stack:
        writers = [RowWriter(stack.enter_context(out.split(name, dtype))) for name, dtype in dtypes.items()]
        yield writers
        for writer in writers:
            writer.flush()
