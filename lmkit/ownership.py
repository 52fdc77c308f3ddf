"""The rule for which files lmkit may delete or replace.

lmkit removes or replaces only files that it has recorded as its own, or that the user has named as the output. It never
removes or replaces a file that the same command reads. When in doubt, it leaves a file alone.

A data folder records its files in manifest.json, and a save folder in run.json. A working folder, which holds temporary
files, is recognised by a marker file.
"""

import contextlib
import contextvars
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from lmkit.errors import UserError

MARKER = ".written-by-lmkit"

_inputs: contextvars.ContextVar[set[str]] = contextvars.ContextVar("inputs")


@contextlib.contextmanager
def tracking_inputs() -> Iterator[None]:
    """Within the block, remember the input files passed to `note_input`, so that lmkit refuses to overwrite them.

    Each command runs in one such block.
    """
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: str | Path) -> None:
    """Record that the running command reads a file, so that lmkit refuses to overwrite or remove that file.

    Args:
        path: The file. For a folder, all files directly inside it are recorded.
    """
    if (inputs := _inputs.get(None)) is not None:
        path = Path(path).expanduser()
        with contextlib.suppress(OSError):
            files = path.iterdir() if path.is_dir() else [path]
            inputs.update(os.path.realpath(file) for file in files if file.is_file())


def command_inputs() -> frozenset[str]:
    """Return the real paths of the files that this command has read so far."""
    return frozenset(_inputs.get(()))


def is_input(path: Path) -> bool:
    """Return whether the running command has read this file."""
    return os.path.realpath(path) in _inputs.get(())


def refuse_input(path: Path, flag: str) -> None:
    """Raise a `UserError` if the output that `flag` names would replace a file that this command reads."""
    if is_input(path):
        raise UserError(
            f"Writing {path} would overwrite the input or the model of this command. Choose another {flag}."
        )


def output_path(text: str, flag: str) -> Path:
    """Return the path that `flag` names. Raises a `UserError` if it is empty, as from an unset shell variable."""
    if not text.strip():
        raise UserError(f"{flag} is empty. Give a path; the current folder is written as a full stop.")
    return Path(text).expanduser()


def not_ours(path: Path, flag: str) -> UserError:
    """Return the error for a file that lmkit did not write, at a path where lmkit needs to write."""
    return UserError(
        f"{path} is in the way, and lmkit has no record of having written it. Nothing was changed. "
        f"Move it away, or choose another {flag}."
    )


def is_working_folder(path: Path) -> bool:
    """Return whether `make_working_folder` made this folder. An empty folder counts, since it has nothing to lose."""
    return path.is_dir() and not path.is_symlink() and ((path / MARKER).is_file() or not any(path.iterdir()))


def make_working_folder(path: Path, flag: str) -> None:
    """Create a folder for temporary files and mark it as lmkit's, or reuse such a folder of an earlier command."""
    if os.path.lexists(path) and not is_working_folder(path):
        raise not_ours(path, flag)
    path.mkdir(exist_ok=True)
    (path / MARKER).touch()


def remove_working_folder(path: Path) -> None:
    """Remove a folder and its contents, but only if `make_working_folder` made it."""
    if not is_working_folder(path):
        return
    for inside in path.iterdir():
        if inside.is_dir() and not inside.is_symlink():
            shutil.rmtree(inside)
        elif inside.name != MARKER:
            inside.unlink()
    (path / MARKER).unlink(missing_ok=True)  # removed last, so that the next command can finish if this one is killed
    path.rmdir()
