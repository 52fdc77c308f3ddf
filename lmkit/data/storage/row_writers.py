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
    """Buffers one array for each example, and passes many at once to an `IndexedWriter`, which is much faster."""

    def __init__(self, writer: IndexedWriter) -> None:
        self._writer = writer
        self._rows: list[Sequence[Any]] = []
        self._size = 0

    def add(self, row: Sequence[float] | str) -> None:
        """Append one example's numbers, or its string if the file's dtype is uint8."""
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
    """Yield a list with a `RowWriter` for each name in `dtypes`, such as "train" or "train.label", in that order.

    The dtype None means token ids. The writers are flushed when the `with` block ends.
    """
    with contextlib.ExitStack() as stack:
        writers = [RowWriter(stack.enter_context(out.split(name, dtype))) for name, dtype in dtypes.items()]
        yield writers
        for writer in writers:
            writer.flush()
