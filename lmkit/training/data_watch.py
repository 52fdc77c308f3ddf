"""Detects that a data folder was rewritten while a run trains on it."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from lmkit.data.storage.folder import DataFolder
from lmkit.data.storage.indexed import paths_of
from lmkit.errors import UserError
from lmkit.tasks.base import Task

_Stamp = tuple[int, int, int] | None  # a file's inode, size and modification time; None if it is gone


class DataWatch:
    """Detects that the data files of a run's splits have changed on disk since the run started.

    It keeps their fingerprints. `check` computes them again only if the file system shows that a file was touched.
    """

    def __init__(self, task: Task, splits: Collection[str]) -> None:
        self._arrays: list[tuple[DataFolder, str, str]] = []  # folder, name and fingerprint
        self._stamps: dict[Path, _Stamp] = {}
        with contextlib.suppress(UserError):  # a plugin's task may have no data folder
            for folder in task.folders:
                used = {part for split in splits for part in folder.parts(split)}
                for name in folder.splits():
                    if name.partition(".")[0] in used:
                        self._remember(folder, name)

    def check(self) -> None:
        """Raise a `UserError` that names the data folder if one of the watched splits has changed."""
        stamps = {path: _stamp(path) for path in self._stamps}
        if stamps == self._stamps:
            return
        for folder, name, fingerprint in self._arrays:
            if _fingerprint(folder, name) != fingerprint:
                raise UserError(
                    f"The data folder {folder.path} has changed since this run started: its {name} is not the same. "
                    "Restore it, then run the same command to resume."
                )
        self._stamps = stamps

    def _remember(self, folder: DataFolder, name: str) -> None:
        with contextlib.suppress(UserError):  # loading the split reports its damage
            arrays = folder.open(name)
            self._arrays.append((folder, name, arrays.fingerprint))
            self._stamps |= {path: _stamp(path) for path in paths_of(arrays.prefix)}


def _fingerprint(folder: DataFolder, name: str) -> str | None:
    try:
        return folder.open(name).fingerprint
    except UserError:
        return None


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
