"""Writing files safely: atomic replacement, which survives a crash, and locks against a second writer."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from lmkit.errors import UserError
from lmkit.messages import warn
from lmkit.ownership import refuse_input

if TYPE_CHECKING:
    import filelock

PARTIAL_SUFFIX = ".lmkit.partial"  # ends the name of a file that is still being written
_LOCK_WAIT = 1.0  # seconds; the ranks of a run that was just killed may still hold the lock for a moment


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a binary stream whose bytes replace a file only if the `with` block ends without an error.

    The bytes go to a temporary file, which is flushed to the disk and then renamed, so a crash leaves the old file
    intact.

    Args:
        path: The file to write. A pipe or a device is written to directly.
    """
    if _is_stream(path):
        with path.open("ab") as stream:
            yield stream
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def write_output(path: Path, flag: str) -> Iterator[BinaryIO]:
    """Open an output file that the user has named, as `atomic_write` does, and yield its binary stream.

    Raises a `UserError` if the file cannot be written, or if the running command also reads it.

    Args:
        path: The file to write. A symbolic link is followed.
        flag: The option that named the file, such as "--output", for error messages.
    """
    refuse_input(path, flag)
    try:
        with atomic_write(path if _is_stream(path) else Path(os.path.realpath(path))) as stream:
            yield stream
            refuse_input(path, flag)  # the block may have opened more inputs
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {flag} {path}: {error.strerror or error}.") from None


def _is_stream(path: Path) -> bool:
    """Return whether the path is a pipe or a device. /dev/stdout counts even if it is redirected to a file."""
    is_descriptor = str(path.parent) in ("/dev/fd", "/proc/self/fd") or str(path) in ("/dev/stdout", "/dev/stderr")
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


@contextlib.contextmanager
def exclusive(folder: Path, flag: str) -> Iterator[None]:
    """Create an output folder and lock it, so that no other lmkit command writes there during the block.

    Args:
        folder: The folder. If this call creates it and nothing is written into it, it is removed again.
        flag: The option that named the folder, such as "--destdir", for error messages.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock_file = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock_file.open("ab").close()  # tells a folder that cannot be written from a file system without locks
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise UserError(f"Cannot write into {folder}: {reason}. Choose another {flag}.") from None
    lock = file_lock(lock_file)
    try:
        lock.acquire(timeout=_LOCK_WAIT)
    except TimeoutError:
        raise UserError(
            f"Another lmkit command is writing into {folder}. Wait for it, or choose another {flag}."
        ) from None
    except OSError:
        warn(f"The file system of {folder} has no locks. Make sure that only one command writes there.")
    try:
        yield
    finally:
        try:
            if created and list(folder.glob("*")) == [lock_file]:
                lock_file.unlink()
                with contextlib.suppress(OSError):
                    for path in created:
                        path.rmdir()
        finally:
            lock.release()


def file_lock(path: Path) -> "filelock.BaseFileLock":
    """Return a lock on a file, not yet acquired. The system releases the lock if the process dies.

    Locking neither empties nor removes the file. On a file system without locks, acquiring raises `OSError`.
    """
    import filelock  # slow to import, and `--help` does not need it

    return filelock.FileLock(path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
