"""A disk cache for indexes of a large corpus, such as its block boundaries.

Each index is computed once, and then memory-mapped by every rank, worker and later run.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lmkit.files import PARTIAL_SUFFIX, atomic_write, file_lock
from lmkit.messages import notice
from lmkit.version import VERSION

LARGE = 1 << 20  # a corpus with fewer lines is not cached, since computing its index is quicker
_KEPT = 64  # the number of most recently used indexes that stay in the cache
_RECORD = b"lmkit keeps an index beside this file.\n"  # the content that marks a lock file as lmkit's


class Source(Protocol):
    """A data file, such as `IndexedArrays`, from which a cached index is computed. `identity` is its cache key."""

    def __len__(self) -> int: ...

    @property
    def identity(self) -> Any: ...


class _Mapped(np.ndarray):
    """A memory-mapped cache file that is pickled as its path, so workers share it. A slice is pickled as a copy."""

    path: Path | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # what is computed from it is an ordinary array or number

    def __reduce__(self) -> Any:
        return (_mapped, (self.path,)) if self.path and self.path.exists() else np.asarray(self).__reduce__()


def cache_folder() -> Path:
    """Return the folder for cached corpus indexes: `$LMKIT_CACHE`, or else `lmkit` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmkit")
    return Path(os.environ.get("LMKIT_CACHE") or default).expanduser()


def shared_index(files: Sequence[Source], what: Any, build: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the cached, read-only result of `build`, which must depend only on the files' indexes and on `what`."""
    if sum(map(len, files)) < LARGE:
        return build()
    key = hashlib.sha256(repr((VERSION, what, [file.identity for file in files])).encode()).hexdigest()[:32]
    built = None
    try:
        path = cache_folder() / f"{key}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_file = path.with_suffix(".lock")
        with file_lock(lock_file):
            with lock_file.open("ab") as stream:
                if not stream.tell():
                    stream.write(_RECORD)
            os.utime(lock_file)  # `_prune` reads from this time when the index was last used
            # A missing or damaged file is built again.
            with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
                return _mapped(path)
            built = build()
            with atomic_write(path) as stream:
                np.save(stream, built)
            _prune(path.parent)
            return _mapped(path)
    except (OSError, RuntimeError) as error:
        notice(f"Each process keeps its own index, since the cache cannot be written ({error}). See LMKIT_CACHE.")
        return build() if built is None else built


def _mapped(path: Path) -> np.ndarray:
    array = np.load(path, mmap_mode="r").view(_Mapped)
    array.path = path
    return np.asanyarray(array)


def _is_ours(lock: Path) -> bool:
    return lock.is_file() and lock.stat().st_size == len(_RECORD) and lock.read_bytes() == _RECORD


def _prune(folder: Path) -> None:
    """Delete all but the 64 most recently used indexes from the cache.

    A process that has memory-mapped a deleted one can still read it.
    """
    is_shared = bool(os.environ.get("LMKIT_CACHE"))  # the default folder holds nothing but lmkit's files
    with contextlib.suppress(FileNotFoundError):  # another process is pruning
        locks = [lock for lock in folder.glob("[0-9a-f]" * 32 + ".lock") if not is_shared or _is_ours(lock)]
        locks.sort(key=lambda lock: lock.stat().st_mtime)
        for lock in locks[:-_KEPT]:
            for name in (f"{lock.stem}.npy", f".{lock.stem}.npy{PARTIAL_SUFFIX}", lock.name):
                (folder / name).unlink(missing_ok=True)
