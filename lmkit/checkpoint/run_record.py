"""`run.json`, which records a run's config and versions, and which files in the save folder the run has written.

A launch is one start of the training command, so a resumed run has several. A checkpoint belongs to the run if it holds
the config of a recorded launch. The run's other files are listed by name.
"""

import contextlib
import datetime
import json
import os
import platform
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmkit.errors import UserError
from lmkit.files import atomic_write
from lmkit.ownership import not_ours
from lmkit.version import VERSION

RECORD = "run.json"
METRICS = "metrics.jsonl"
Ending = Literal["finished", "stopped", "failed"]
_ABOUT_THE_FOLDER = ("earlier", "files", "adopted")  # the other keys describe the latest launch


class RunRecord:
    """A save folder's run.json, which lists the config of each start of the run, and the files that it has written.

    Changes stay in memory until the first `add_launch`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()  # a sharded checkpoint is saved in a thread of its own
        self._is_started = False
        content = read_record(folder)
        self.exists = bool(content)
        self.lists_files = "files" in content  # lmkit 0.1.0 wrote no list
        self._launch = {key: value for key, value in content.items() if key not in _ABOUT_THE_FOLDER}
        self._earlier: list[dict[str, Any]] = content.get("earlier", [])
        self._adopted: list[Any] = content.get("adopted", [])  # configs of checkpoints that came without their record
        self.files: set[str] = set(content.get("files", []))  # relative to the folder

    def has_config(self, config: Any) -> bool:
        """Return whether a checkpoint with this config belongs to the run."""
        launches = [launch.get("config") for launch in (self._launch, *self._earlier)]
        return json.loads(json.dumps(config)) in [*launches, *self._adopted]

    def adopt_config(self, config: Any) -> None:
        """Note in run.json that checkpoints with this config are this run's, even if no listed start had it."""
        if not self.has_config(config):
            self._adopted.append(json.loads(json.dumps(config)))

    def add_launch(
        self, config: dict[str, Any], updates: int, fingerprint: dict[str, Any], given: Iterable[str] = ()
    ) -> None:
        """Write this start of training into run.json: its config, update count, data fingerprint and versions.

        The previous start moves to the list `earlier`, with only the values that differ. `given` has the options that
        the user has set, as "section.option".
        """
        import torch  # reading a run.json does not need it

        versions = {
            "lmkit": VERSION,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        }
        launch = {
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "after_update": updates,
            "status": "running",
            "threads": torch.get_num_threads(),
            "versions": versions,
            "data_fingerprint": fingerprint,
            "config": json.loads(json.dumps(config)),
            "given": sorted(given),
        }
        if self._launch:
            self._earlier.append({key: value for key, value in self._launch.items() if value != launch.get(key)})
        self._launch, self._is_started = launch, True
        self._write()

    def end_launch(self, status: Ending, reason: str = "") -> None:
        """Write into run.json how the latest start of training has ended, and why if it has not finished."""
        if self._launch.get("status", status) == status:
            return
        self._launch = {key: value for key, value in self._launch.items() if key != "reason"} | {"status": status}
        if reason:
            self._launch["reason"] = reason
        self._is_started = True
        with contextlib.suppress(OSError):  # on a full disk, the run is reported as unfinished
            self._write()

    def claim(self, name: str) -> bool:
        """List a file in run.json as this run's, before writing it. Returns False if another's file has that name."""
        if name not in self.files:
            if os.path.lexists(self.folder / name):
                return False
            self.adopt_files([name])
        return True

    def adopt_files(self, names: Iterable[str]) -> None:
        """Add these names to run.json's list of the files that this run has written, and so may replace or delete."""
        with self._lock:
            self.files = self.files | set(names)
        self._write()

    def forget(self, name: str) -> None:
        """Remove a file's name from run.json's list of the files that this run has written. Call it after deleting."""
        with self._lock:
            self.files = self.files - {name}
        self._write()

    def _write(self) -> None:
        if not self._is_started:
            return
        with self._lock, atomic_write(self.folder / RECORD) as stream:
            content = self._launch | {"earlier": self._earlier, "files": sorted(self.files)}
            if self._adopted:
                content["adopted"] = self._adopted
            stream.write(json.dumps(content, indent=1).encode() + b"\n")


def count_launches(folder: Path) -> int:
    """Return how often training has started in a save folder."""
    with contextlib.suppress(UserError, OSError):
        if content := read_record(folder):
            return len(content["earlier"]) + 1
    return 0


def read_record(folder: Path) -> dict[str, Any]:
    """Return the content of a folder's run.json, or {} if it has none. Raises a `UserError` if that is not lmkit's."""
    path = folder / RECORD
    if not os.path.lexists(path):
        return {}
    try:
        content: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
        is_ours = "lmkit" in content["versions"] and all(isinstance(each, dict) for each in content["earlier"])
    except (ValueError, LookupError, TypeError, RecursionError):
        is_ours = False
    if not is_ours:
        raise not_ours(path, "--save-dir")
    return content
