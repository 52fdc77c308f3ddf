"""Telling the checkpoints that a run has written from other files in its save folder."""

import contextlib
import os
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lmkit.checkpoint.format import Checkpoint, DamagedCheckpoint
from lmkit.checkpoint.run_record import RunRecord
from lmkit.checkpoint.shards import SHARDS

LAST = "checkpoint_last.pt"
BEST = "checkpoint_best.pt"
PREVIOUS = LAST + ".bak"  # the previous checkpoint_last.pt, in case the latest gets damaged

EPOCH_NAME = re.compile(r"checkpoint([1-9][0-9]*)\.pt")
UPDATE_NAME = re.compile(r"checkpoint_[1-9][0-9]*_(0|[1-9][0-9]*)\.pt")
SCORED_NAME = re.compile(r"checkpoint\.best_(.+)_(-?[0-9]+\.[0-9]+)_([0-9]+)\.pt")


class Summary(NamedTuple):
    """A checkpoint's config and training state, read without its tensors."""

    config: dict[str, dict[str, Any]]
    training: dict[str, Any]  # empty if it cannot be resumed
    shards: str | None  # the folder of its tensors, relative to the save folder


def has_checkpoint_name(name: str) -> bool:
    """Return whether a file name is one that lmkit gives to checkpoints."""
    patterns = (EPOCH_NAME, UPDATE_NAME, SCORED_NAME)
    return name in (LAST, BEST, PREVIOUS) or any(pattern.fullmatch(name) for pattern in patterns)


def starts_as_checkpoint(path: Path) -> bool:
    """Return whether a file's first bytes are those of an lmkit checkpoint. This holds for a truncated one too."""
    with path.open("rb") as stream:
        head = stream.read(1024)
    return head.startswith(b"PK") and b"lmkit_version" in head


class OwnCheckpoints:
    """Decides which files in a save folder this run has written, and so may replace or delete."""

    def __init__(self, record: RunRecord) -> None:
        self._record, self._folder = record, record.folder
        self._summaries: dict[Path, tuple[tuple[int, ...], Summary | None]] = {}

    def adopt(self, newest: Checkpoint) -> None:
        """When resuming from `newest`, list the run's earlier checkpoints in run.json if that file has lost them."""
        record = self._record
        is_last = Path(newest.source).name == LAST  # any other file may be a model that the user has put there
        if is_last:
            record.adopt_config(newest.config)
        if record.lists_files and not newest.shards:
            return
        for path in [path for path in self._folder.iterdir() if has_checkpoint_name(path.name)]:
            with contextlib.suppress(OSError, DamagedCheckpoint):
                summary = self.summary(path)
                if summary and is_last and not record.exists and _identity(summary) == _identity(newest):
                    record.adopt_config(summary.config)
                if summary and summary.shards and record.has_config(summary.config):
                    record.adopt_files([summary.shards])

    def summary(self, path: Path) -> Summary | None:
        """Return a checkpoint's config and training state without its tensors, or None if lmkit did not write it.

        Raises `OSError` or `DamagedCheckpoint` if that cannot be told.
        """
        if not path.is_file():
            return None
        status = path.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if path not in self._summaries or self._summaries[path][0] != version:
            self._summaries[path] = version, _read_summary(path)
        return self._summaries[path][1]

    def own_summary(self, path: Path) -> Summary | None:
        """Return a checkpoint's config and training state, or None unless this run surely wrote it under that name."""
        try:
            summary = self.summary(path)
        except (OSError, DamagedCheckpoint):
            return None
        if summary and self._record.has_config(summary.config) and _was_saved_as(summary, path.name):
            return summary
        return None

    def may_replace(self, path: Path) -> bool:
        """Return whether the path is free, or holds a checkpoint of this run, or holds a damaged checkpoint."""
        if not os.path.lexists(path):
            return True
        try:
            self.summary(path)
        except DamagedCheckpoint:
            return True
        except OSError:
            return False
        return self.own_summary(path) is not None


def _read_summary(path: Path) -> Summary | None:
    with path.open("rb") as stream:
        if stream.read(2) != b"PK":
            return None
    try:
        content = torch.load(path, map_location="meta", weights_only=True, mmap=True)
        if not isinstance(content, dict) or "lmkit_version" not in content:
            return None
        training = {key: value for key, value in (content.get("training") or {}).items() if key != "optimizer"}
        shards = content.get("shards")
        return Summary(content["config"], training, shards and f"{SHARDS}/{Path(shards['folder']).name}")
    except (RuntimeError, pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        if starts_as_checkpoint(path):
            raise DamagedCheckpoint(f"{path} is damaged ({error}).") from None
        return None


def _identity(saved: Summary | Checkpoint) -> tuple[Any, ...]:
    """Return the values that identify a run across resumes: its save folder, seed, model options and data."""
    config = saved.config
    folder, seed = config.get("checkpoint", {}).get("save_dir"), config.get("common", {}).get("seed")
    return folder, seed, config.get("model"), saved.training.get("data")


def _was_saved_as(summary: Summary, name: str) -> bool:
    """Return whether the run would have saved this checkpoint under this file name.

    If not, the user has copied it to a name that looks like lmkit's in order to keep it.
    """
    if name in (LAST, BEST, PREVIOUS):
        return True
    if not summary.training:
        return False
    options, position = summary.config["checkpoint"], summary.training["position"]
    updates = summary.training["progress"]["updates"]
    if found := EPOCH_NAME.fullmatch(name):
        epoch = int(found[1])
        is_due = not options["no_epoch_checkpoints"] and epoch % options["save_interval"] == 0
        return is_due and (position["epoch"], position["samples"]) == (epoch + 1, 0)
    if found := UPDATE_NAME.fullmatch(name):
        every = options["save_interval_updates"]
        is_due = options["no_last_checkpoints"] or (every > 0 and updates % every == 0)
        return is_due and int(found[1]) == updates
    found = SCORED_NAME.fullmatch(name)
    return found is not None and options["keep_best_checkpoints"] > 0 and int(found[3]) == updates
