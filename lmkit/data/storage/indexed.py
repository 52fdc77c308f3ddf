"""Reading fairseq's and Megatron's `PREFIX.bin` and `PREFIX.idx`, which hold many arrays of numbers."""

import bisect
import copy
import functools
import hashlib
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmkit.data.storage.index_cache import shared_index
from lmkit.data.storage.index_formats import parse_index
from lmkit.errors import UserError
from lmkit.ownership import note_input

# A file of up to this many elements is checked whole when it is opened; a larger one is spot-checked.
_CHECKED_WHOLE = 1 << 24
_SLICE_SIZE = 1 << 18  # elements that are checked at a time
_SAMPLES, _SAMPLE_SIZE = 256, 1 << 12


def paths_of(prefix: Path) -> tuple[Path, Path]:
    """Return the paths `PREFIX.bin` and `PREFIX.idx`."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class IndexedArrays:
    """A read-only, memory-mapped list of one-dimensional arrays, such as the token ids of each line of a split.

    `arrays[i]` returns a copy of the i-th array. `DataFolder.open` is the usual way to get an instance.

    Args:
        prefix: The path of the `.bin` and `.idx` files without their suffix.
        vocab_size: For token ids, the size of the dictionary. An id outside it raises a `UserError`.
    """

    sizes: np.ndarray  # the length of each array, [arrays]
    # Only in Megatron's files: the index of each document's first array, then the number of arrays.
    document_index: np.ndarray | None
    _starts: np.ndarray
    _data: np.ndarray
    _part: tuple[int, int] | None

    def __init__(self, prefix: Path, vocab_size: int | None = None) -> None:
        self.prefix, self.vocab_size = prefix, vocab_size
        self._open()
        self._check_index()
        for piece in _slices_to_check(self.total):
            self._check_ids(self._data[piece])

    def __getstate__(self) -> tuple[Any, ...]:
        return self.prefix, self.vocab_size, self._part

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.prefix, self.vocab_size, part = state
        self._open()
        if part:
            self._narrow(*part)

    def part(self, first: int, end: int) -> Self:
        """Return a view of a range of the file's arrays. The range must consist of whole documents.

        Args:
            first: The index of the first array.
            end: The index after the last array.
        """
        part = copy.copy(self)
        part._narrow(first, end)
        return part

    def _narrow(self, first: int, end: int) -> None:
        start, stop = self.start(first), self.start(end)
        self._part, self._origin, self._data = (first, end), start, self._data[start:stop]
        self.sizes, self._starts = self.sizes[first:end], self._starts[first:end]
        if self.document_index is not None:
            edges = self.document_index
            within = edges[bisect.bisect_left(edges, first) : bisect.bisect_right(edges, end)]
            self.document_index = within - first if first else within

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> np.ndarray:
        start = int(self._starts[index]) // self._unit - self._origin
        return self.read(start, start + int(self.sizes[index]))

    def start(self, index: int) -> int:
        """Return the position at which an array starts in the concatenation of all arrays.

        Args:
            index: The array's index. `len(self)` gives the end of the last array.
        """
        return int(self._starts[index]) // self._unit - self._origin if index < len(self.sizes) else self.total

    @property
    def has_end_tokens(self) -> bool:
        """Whether every array ends in the end-of-sentence token, as in fairseq's files but not in Megatron's."""
        return self.document_index is None

    @property
    def total(self) -> int:
        """The number of elements in all arrays."""
        return len(self._data)

    def documents(self) -> np.ndarray:
        """Return the index of each document's first array and the index after its last, [documents, 2].

        Megatron's files record their documents. In fairseq's files, blank lines separate them.
        """
        return shared_index([self], "documents", self._find_documents)

    def _find_documents(self) -> np.ndarray:
        if self.document_index is not None:
            return np.stack([self.document_index[:-1], self.document_index[1:]], axis=1)
        has_text = np.concatenate([[False], self.sizes > 1, [False]])
        return np.flatnonzero(has_text[1:] != has_text[:-1]).reshape(-1, 2)

    def text(self, index: int) -> str:
        """Return a string that was stored as an array of UTF-8 bytes.

        Args:
            index: The array's index.
        """
        return self[index].astype(np.uint8).tobytes().decode(errors="surrogatepass")

    def read(self, start: int, end: int) -> np.ndarray:
        """Return a copy of a range of the concatenation of all arrays, [end - start]. Integers come as int64.

        Args:
            start: The position of the first element.
            end: The position after the last element.
        """
        part = self._data[start:end]
        if self._is_large:
            self._check_ids(part)
        part = part.astype(np.int64 if part.dtype.kind in "iu" else part.dtype)
        return part - self._shift if self._shift else part

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short hash of the content. A file of more than 2^24 elements is hashed from evenly spaced pieces."""
        return _digest(self.sizes, self._data)

    @property
    def identity(self) -> tuple[Any, ...]:
        """A cache key for these arrays: a content hash, their range in the file, and its modification time."""
        return self.fingerprint, self._part, self._written_at

    def _open(self) -> None:
        self._bin, self._idx = paths_of(self.prefix)
        index, data = _map(self._idx), _map(self._bin)
        note_input(self._idx)
        note_input(self._bin)
        try:
            parsed = parse_index(index)
        except ValueError as error:
            raise self._damaged(self._idx, str(error)) from None
        dtype, self.sizes, self._starts, self._unit, self._shift, self.document_index = parsed
        self._part, self._written_at = None, self._idx.stat().st_mtime_ns
        self._origin = 0
        needed = (int(self._starts[-1]) // self._unit + int(self.sizes[-1])) * dtype.itemsize if len(self) else 0
        if len(data) != needed:
            raise self._damaged(self._bin, f"it has {len(data):,} bytes, and {self._idx.name} lists {needed:,}")
        if self.vocab_size is not None and dtype.kind == "f":
            raise self._damaged(self._idx, "it holds floating-point numbers, not token ids")
        self._data = np.frombuffer(data, dtype)
        self._is_large = self.total > _CHECKED_WHOLE
        if isinstance(data, mmap.mmap) and self._is_large:
            data.madvise(mmap.MADV_RANDOM)  # reading ahead would only evict pages of a corpus beyond RAM

    def _check_index(self) -> None:
        for piece in _slices_to_check(len(self)):
            sizes, starts = self.sizes[piece].astype(np.int64) * self._unit, self._starts[piece]
            before = piece.start - 1
            start = int(self._starts[before]) + int(self.sizes[before]) * self._unit if piece.start else 0
            wrong = (sizes < 0) | (starts - sizes.cumsum() + sizes != start)
            if wrong.any():
                raise self._damaged(self._idx, f"entry {piece.start + wrong.argmax()} does not follow the one before")
        edges = self.document_index
        if edges is not None and (
            not len(edges) or edges[0] or edges[-1] != len(self) or (edges[1:] < edges[:-1]).any()
        ):
            raise self._damaged(self._idx, "its documents do not run in order from the first sequence to the last")

    def _check_ids(self, part: np.ndarray) -> None:
        if self.vocab_size is not None and len(part):
            for token in (int(part.min()) - self._shift, int(part.max()) - self._shift):
                if not 0 <= token < self.vocab_size:
                    raise UserError(
                        f"{self._bin} holds the id {token}, but the dictionary has {self.vocab_size} symbols. "
                        "Use the dict.txt or --tokenizer that the file was made with, or run lmkit-preprocess again."
                    )

    @staticmethod
    def _damaged(path: Path, how: str) -> UserError:
        return UserError(f"{path} is damaged or cut short: {how}. Copy it again, or run lmkit-preprocess again.")


def fingerprint_of(prefix: Path) -> str:
    """Return the `fingerprint` of arrays that were just written, without holding their pages in memory."""
    bin_path, idx_path = paths_of(prefix)
    index, data = _map(idx_path), _map(bin_path)
    parsed = parse_index(index)

    def release_pages() -> None:
        for mapped in (index, data):
            if isinstance(mapped, mmap.mmap):
                mapped.madvise(mmap.MADV_DONTNEED)

    return _digest(parsed.sizes, np.frombuffer(data, parsed.dtype), release_pages)


def _digest(sizes: np.ndarray, data: np.ndarray, after_piece: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256(f"{len(sizes)} {len(data)}".encode())
    for array in (sizes, data):
        for piece in _slices_to_check(len(array)):
            digest.update(array[piece].tobytes())
            after_piece()
    return digest.hexdigest()[:16]


def _slices_to_check(length: int) -> Iterator[slice]:
    """Return slices that cover an array of this length, or evenly spaced pieces of it if it is very long."""
    if length <= _CHECKED_WHOLE:
        return (slice(start, start + _SLICE_SIZE) for start in range(0, length, _SLICE_SIZE))
    starts = ((length - _SAMPLE_SIZE) * step // (_SAMPLES - 1) for step in range(_SAMPLES))
    return (slice(start, start + _SAMPLE_SIZE) for start in starts)


def _map(path: Path) -> Any:
    """Memory-map a file for reading. An empty file, which cannot be mapped, gives empty bytes."""
    try:
        with path.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. A .bin and its .idx go together.") from None
