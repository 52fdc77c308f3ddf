"""fairseq's `PREFIX.bin` and `PREFIX.idx`: many arrays of numbers, memory-mapped. See docs/formats.md."""

import functools
import hashlib
import mmap
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lmkit.errors import UserError

Layout = Literal["mmap", "lazy", "cached"]

_MMAP_MAGIC, _MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")
_LAZY_MAGIC, _LAZY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s5Q")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2", 9: "<u4", 10: "<u8"}
_STEP = 1 << 20  # elements handled at a time, which keeps memory flat
_WINDOWS = 64  # of _STEP elements: a file up to this size is checked whole on opening, a larger one in samples


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<u4")


def paths_of(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class IndexedArrays:
    """Read-only arrays, back to back. With `vocab_size` they are token ids, and are checked against it."""

    sizes: np.ndarray  # of each array

    def __init__(self, prefix: Path, vocab_size: int | None = None) -> None:
        self.prefix, self.vocab_size = prefix, vocab_size
        self._open()
        self._check_index()
        for window in self._windows(self._data):
            self._checked(window)

    def __getstate__(self) -> tuple[Path, int | None]:
        return self.prefix, self.vocab_size

    def __setstate__(self, state: tuple[Path, int | None]) -> None:
        self.prefix, self.vocab_size = state
        self._open()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> np.ndarray:
        start = int(self._starts[index]) // self._unit
        return self.read(start, start + int(self.sizes[index]))

    @property
    def total(self) -> int:
        """The number of elements in all arrays."""
        return len(self._data)

    def documents(self) -> np.ndarray:
        """[first, end) of each document's sequences. Blank lines, which hold only their end token, part them."""
        has_text = np.concatenate([[False], self.sizes > 1, [False]])
        return np.flatnonzero(has_text[1:] != has_text[:-1]).reshape(-1, 2)

    def read(self, start: int, end: int) -> np.ndarray:
        """A copy of elements `start` to `end` of the arrays laid end to end; integers come as int64."""
        part = self._data[start:end]
        if self.total > _WINDOWS * _STEP:
            self._checked(part)
        part = part.astype(np.int64 if part.dtype.kind in "iu" else part.dtype)
        return part - self._shift if self._shift else part

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the content: of all of it up to 64 Mi elements, and of 64 even samples beyond."""
        digest = hashlib.sha256(f"{len(self)} {self.total}".encode())
        for array in (self.sizes, self._data):
            for window in self._windows(array):
                digest.update(window.tobytes())
        return digest.hexdigest()[:16]

    def _open(self) -> None:
        self._bin, self._idx = paths_of(self.prefix)
        index, data = _map(self._idx), _map(self._bin)
        if index[:9] == _MMAP_MAGIC and len(index) >= _MMAP_HEADER.size:
            _, version, code, count = _MMAP_HEADER.unpack_from(index)
            expected = _MMAP_HEADER.size + 12 * count
            sizes_at, sizes_type, starts_at = _MMAP_HEADER.size, "<i4", _MMAP_HEADER.size + 4 * count
        elif index[:8] == _LAZY_MAGIC and len(index) >= _LAZY_HEADER.size:
            _, version, code, _, count, _ = _LAZY_HEADER.unpack_from(index)
            expected = _LAZY_HEADER.size + 24 * count + 16
            sizes_at, sizes_type, starts_at = expected - 8 * count, "<i8", _LAZY_HEADER.size + 8 * (count + 1)
        else:
            raise self._damaged(self._idx, "it does not start with the header of a fairseq index")
        if version != 1 or code not in _DTYPES:
            raise self._damaged(self._idx, f"its header has version {version} and type code {code}")
        if len(index) != expected:
            if len(index) >= expected + 16:
                raise UserError(f"{self._idx} seems to be a Megatron index. lmkit reads fairseq's.")
            raise self._damaged(self._idx, f"{count:,} entries need {expected:,} bytes, not {len(index):,}")
        dtype = np.dtype(_DTYPES[code])
        lazy = sizes_type == "<i8"
        self._shift = int(lazy)  # the lazy format stores id + 1
        self._unit = 1 if lazy else dtype.itemsize  # it counts starts in elements, the other in bytes
        self.sizes = np.frombuffer(index, sizes_type, count, sizes_at)
        self._starts = np.frombuffer(index, "<i8", count, starts_at)
        needed = (int(self._starts[-1]) // self._unit + int(self.sizes[-1])) * dtype.itemsize if count else 0
        if len(data) != needed:
            raise self._damaged(self._bin, f"it has {len(data):,} bytes, and {self._idx.name} lists {needed:,}")
        if self.vocab_size is not None and dtype.kind == "f":
            raise self._damaged(self._idx, "it holds floating-point numbers, not token ids")
        self._data = np.frombuffer(data, dtype)
        if isinstance(data, mmap.mmap) and self.total > _WINDOWS * _STEP:
            data.madvise(mmap.MADV_RANDOM)  # reading ahead would only evict pages of a corpus beyond RAM

    def _check_index(self) -> None:
        start = 0
        for first in range(0, len(self), _STEP):
            sizes = self.sizes[first : first + _STEP].astype(np.int64) * self._unit
            ends = start + np.cumsum(sizes)
            wrong = (sizes < 0) | (self._starts[first : first + _STEP] != ends - sizes)
            if wrong.any():
                raise self._damaged(self._idx, f"entry {first + wrong.argmax()} does not follow the one before")
            start = int(ends[-1])

    @staticmethod
    def _windows(array: np.ndarray) -> Iterator[np.ndarray]:
        whole = len(array) <= _WINDOWS * _STEP
        spread = [(len(array) - _STEP) * step // (_WINDOWS - 1) for step in range(_WINDOWS)]
        return (array[start : start + _STEP] for start in (range(0, len(array), _STEP) if whole else spread))

    def _checked(self, part: np.ndarray) -> None:
        if self.vocab_size is not None and len(part):
            for token in (int(part.min()) - self._shift, int(part.max()) - self._shift):
                if not 0 <= token < self.vocab_size:
                    raise UserError(
                        f"{self._bin} holds the id {token}, but the dictionary has {self.vocab_size} symbols. "
                        "Use the dict.txt that the file was made with, or run lmkit-preprocess again."
                    )

    @staticmethod
    def _damaged(path: Path, how: str) -> UserError:
        return UserError(f"{path} is damaged or cut short: {how}. Copy it again, or run lmkit-preprocess again.")


def _map(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. A .bin and its .idx go together.") from None


class IndexedWriter:
    """Streams arrays to disk; the index is written when the `with` block ends without an error."""

    def __init__(self, prefix: Path, dtype: DTypeLike, layout: Layout = "mmap") -> None:
        self._bin, self._idx = paths_of(prefix)
        self._lazy = layout != "mmap"
        self._dtype = np.dtype("<i4" if self._lazy else dtype)
        codes = [code for code, name in _DTYPES.items() if np.dtype(name) == self._dtype]
        if not codes:
            raise ValueError(f"indexed files hold integers or float64, not {self._dtype}")
        self._code = codes[-1]
        self.count = self.total = 0

    def __enter__(self) -> Self:
        self._data = self._bin.open("wb")
        self._sizes = tempfile.TemporaryFile(dir=self._bin.parent)
        return self

    def add(self, values: ArrayLike, sizes: ArrayLike | None = None) -> None:
        """Append one array, or with `sizes` several that lie end to end in `values`."""
        values = np.asarray(values).reshape(-1)
        sizes = np.asarray([len(values)] if sizes is None else sizes, "<i4")
        stored = (values + 1 if self._lazy else values).astype(self._dtype)
        if sizes.sum() != len(values) or not np.array_equal(stored, values + 1 if self._lazy else values):
            raise ValueError(f"{self._bin}: the values do not match their sizes, or do not fit {self._dtype}")
        self._data.write(stored.data)
        self._sizes.write(sizes.tobytes())
        self.count += len(sizes)
        self.total += len(values)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._data, self._sizes:
            if error is None:
                with self._idx.open("wb") as index:
                    index.writelines(self._lazy_index() if self._lazy else self._mmap_index())

    def _mmap_index(self) -> Iterator[bytes]:
        yield _MMAP_HEADER.pack(_MMAP_MAGIC, 1, self._code, self.count)
        yield from (sizes.astype("<i4").tobytes() for sizes, _ in self._entries())
        yield from ((starts * self._dtype.itemsize).astype("<i8").tobytes() for _, starts in self._entries())

    def _lazy_index(self) -> Iterator[bytes]:
        yield _LAZY_HEADER.pack(_LAZY_MAGIC, 1, self._code, self._dtype.itemsize, self.count, self.count)
        for first in range(0, self.count + 1, _STEP):
            yield np.arange(first, min(first + _STEP, self.count + 1), dtype="<i8").tobytes()
        yield from (starts.astype("<i8").tobytes() for _, starts in self._entries())
        yield struct.pack("<q", self.total)
        yield from (sizes.astype("<i8").tobytes() for sizes, _ in self._entries())

    def _entries(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The sizes and the starts, in elements, a part at a time."""
        self._sizes.seek(0)
        start = 0
        while raw := self._sizes.read(_STEP):
            sizes = np.frombuffer(raw, "<i4").astype(np.int64)
            ends = start + np.cumsum(sizes)
            yield sizes, ends - sizes
            start = int(ends[-1])
