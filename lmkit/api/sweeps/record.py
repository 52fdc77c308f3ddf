"""`sweep.json`, which lists the jobs of a Hydra sweep. It tells of those that have left no run.json of their own."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkit.checkpoint.run_record import count_launches
from lmkit.files import atomic_write
from lmkit.ownership import not_ours
from lmkit.version import VERSION

SWEEP_RECORD = "sweep.json"
SWEEP_TABLE = "sweep.csv"


@dataclasses.dataclass
class PlannedRun:
    """One job of a sweep.

    Attributes:
        folder: Its save folder, relative to the sweep's.
        overrides: The swept options, with this job's values.
        error: Why the job has failed, or "".
        launches: How often training had started in the folder at that failure. A later start makes the error obsolete.
    """

    folder: str
    overrides: dict[str, Any]
    error: str = ""
    launches: int = 0


class SweepRecord:
    """The sweep.json of a folder. Raises a `UserError` if another program's file has that name.

    Attributes:
        folder: The sweep's folder.
        jobs: The jobs of all sweeps in that folder.
        files: The names of the other files that a sweep has written there, and so may replace.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.jobs: list[PlannedRun] = []
        self.files: list[str] = []
        path = folder / SWEEP_RECORD
        if not os.path.lexists(path):
            return
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
            self.jobs = [PlannedRun(**job) for job in content["jobs"]]
            self.files = list(content["files"])
            is_ours = "lmkit_version" in content
        except (ValueError, LookupError, TypeError, RecursionError):
            is_ours = False
        if not is_ours:
            raise not_ours(path, "checkpoint.save_dir")

    def plan(self, jobs: Sequence[PlannedRun]) -> None:
        """Add a new sweep's jobs. Of earlier sweeps, only the jobs that have started training stay."""
        planned = {job.folder for job in jobs}
        earlier = [job for job in self.jobs if job.folder not in planned and count_launches(self.folder / job.folder)]
        self.jobs = [*earlier, *jobs]

    def write(self) -> None:
        content = {"lmkit_version": VERSION, "files": self.files, "jobs": list(map(dataclasses.asdict, self.jobs))}
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.folder / SWEEP_RECORD) as stream:
            stream.write(json.dumps(content, indent=1).encode() + b"\n")
