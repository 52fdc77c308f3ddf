"""Writing arrays into `PREFIX.bin`, and their index into `PREFIX.idx`."""

import array
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lmkit.data.storage.index_formats import DTYPES, LAZY_HEADER, LAZY_MAGIC, MMAP_HEADER, MMAP_MAGIC, STEP, IndexFormat
from lmkit.data.storage.indexed import paths_of

_SIZE = struct.Struct("<i")


class IndexedWriter:
    """Streams arrays to disk. The index is written when the `with` block ends without an error.

    Args:
        prefix: The path of the two files without their suffix.
        dtype: The type of the values: an integer type or float64.
        layout: The file format, as for `--dataset-impl`.

    Attributes:
        count: The number of arrays so far.
        total: The number of values in them.
    """

    def __init__(self, prefix: Path, dtype: DTypeLike, layout: IndexFormat = "mmap") -> None:
        self._bin, self._idx = paths_of(prefix)
        self._lazy = layout in ("lazy", "cached")
        self._documents = array.array("q", [0]) if layout == "megatron" else None
        self._dtype = np.dtype("<i4" if self._lazy else dtype)
        codes = [code for code, name in DTYPES.items() if np.dtype(name) == self._dtype]
        if not codes:
            raise ValueError(f"indexed files hold integers or float64, not {self._dtype}")
        self._code = codes[-1]
        self.count = self.total = 0

    def __enter__(self) -> Self:
        self._data = self._bin.open("wb")
        self._sizes = tempfile.TemporaryFile(dir=self._bin.parent)
        return self

    def add(self, values: ArrayLike, sizes: ArrayLike | None = None) -> None:
        """Append one array or string. With `sizes`, append several arrays that are concatenated in `values`."""
        if isinstance(values, str):
            values = np.frombuffer(values.encode(errors="surrogatepass"), np.uint8)
        values = np.asarray(values).reshape(-1)
        sizes = np.asarray([len(values)] if sizes is None else sizes, "<i4")
        if sizes.sum() != len(values):
            raise ValueError(f"{self._bin}: the values do not match their sizes")
        self._write(values)
        self._sizes.write(sizes.tobytes())
        self.count += len(sizes)

    def extend_last(self, values: ArrayLike) -> None:
        """Append values to the array that was added last."""
        values = np.asarray(values).reshape(-1)
        self._write(values)
        self._sizes.seek(-_SIZE.size, os.SEEK_END)
        (size,) = _SIZE.unpack(self._sizes.read(_SIZE.size))
        self._sizes.seek(-_SIZE.size, os.SEEK_END)
        self._sizes.write(_SIZE.pack(size + len(values)))

    def _write(self, values: np.ndarray) -> None:
        if self._lazy:  # fairseq's lazy format counts from 1, as Lua does
            values = values + 1
        stored = values.astype(self._dtype)
        if not np.array_equal(stored, values, equal_nan=stored.dtype.kind == "f"):
            raise ValueError(f"{self._bin}: the values do not fit {self._dtype}")
        self._data.write(stored.data)
        self.total += len(values)

    def end_documents(self, counts: ArrayLike) -> None:
        """Record document boundaries, in Megatron's layout. Each count is the number of arrays before a boundary."""
        assert self._documents is not None
        for count in np.asarray(counts).reshape(-1).tolist():
            if count > self._documents[-1]:
                self._documents.append(count)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._data, self._sizes:
            if error is None:
                with self._idx.open("wb") as index:
                    index.writelines(self._lazy_index() if self._lazy else self._mmap_index())

    def _mmap_index(self) -> Iterator[bytes]:
        yield MMAP_HEADER.pack(MMAP_MAGIC, 1, self._code, self.count)
        if self._documents is not None:
            self.end_documents(self.count)
            yield struct.pack("<Q", len(self._documents))
        yield from (sizes.astype("<i4").tobytes() for sizes, _ in self._entries())
        yield from ((starts * self._dtype.itemsize).astype("<i8").tobytes() for _, starts in self._entries())
        yield np.array(self._documents or [], "<i8").tobytes()

    def _lazy_index(self) -> Iterator[bytes]:
        yield LAZY_HEADER.pack(LAZY_MAGIC, 1, self._code, self._dtype.itemsize, self.count, self.count)
        for first in range(0, self.count + 1, STEP):
            yield np.arange(first, min(first + STEP, self.count + 1), dtype="<i8").tobytes()
        yield from (starts.astype("<i8").tobytes() for _, starts in self._entries())
        yield struct.pack("<q", self.total)
        yield from (sizes.astype("<i8").tobytes() for sizes, _ in self._entries())

    def _entries(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sizes and start offsets of the written arrays, in elements, reading 1 MiB of sizes at a time."""
        self._sizes.seek(0)
        start = 0
        while raw := self._sizes.read(STEP):
            sizes = np.frombuffer(raw, "<i4").astype(np.int64)
            ends = start + np.cumsum(sizes)
            yield sizes, ends - sizes
            start = int(ends[-1])
