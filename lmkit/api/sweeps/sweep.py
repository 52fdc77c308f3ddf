"""A Hydra sweep while it runs: it notes the jobs that fail, and ends with the table of results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkit.api.sweeps.record import SWEEP_TABLE, PlannedRun, SweepRecord
from lmkit.api.sweeps.runs import read_run
from lmkit.api.sweeps.summary import summarize_runs
from lmkit.api.sweeps.table import print_table, to_csv
from lmkit.checkpoint.run_record import count_launches
from lmkit.files import atomic_write
from lmkit.messages import notice, warn


class Sweep:
    """The jobs of one `lmkit-hydra-train --multirun`. Its folder is the nearest one that holds all their save folders.

    Args:
        folders: Each job's save folder.
        overrides: Each job's values of the swept options.
    """

    def __init__(self, folders: Sequence[Path], overrides: Sequence[dict[str, Any]]) -> None:
        self._folders = folders
        common = Path(os.path.commonpath([folder.resolve().parent for folder in folders]))
        self._record = SweepRecord(common if folders[0].is_absolute() else Path(os.path.relpath(common)))
        self._jobs = [
            PlannedRun(os.path.relpath(folder.resolve(), common), values)
            for folder, values in zip(folders, overrides, strict=True)
        ]
        self._record.plan(self._jobs)

    @property
    def has_started(self) -> bool:
        """Whether any job has got as far as training, in this command or in an earlier one."""
        return any(map(count_launches, self._folders))

    def note_end(self, index: int, error: str = "") -> None:
        """Record that the job at this index has ended, and why if it has failed."""
        job = self._jobs[index]
        job.error, job.launches = error, count_launches(self._folders[index])
        if error or index == 0:  # so that the list is there even if the sweep is killed
            self._save(None)

    def report(self, as_json: bool) -> None:
        """Save the table of results in the sweep's folder, and print it. It includes earlier sweeps in that folder."""
        folder = self._record.folder
        jobs = {job.folder: job for job in self._record.jobs}  # a value may have been listed twice
        summaries = summarize_runs([read_run(folder / name, job) for name, job in jobs.items()])
        is_free = SWEEP_TABLE in self._record.files or not os.path.lexists(folder / SWEEP_TABLE)
        is_saved = self._save(to_csv(summaries) if is_free else None)
        notice("Validation at the best checkpoint, as the mean ± the standard deviation over seeds:")
        print_table(summaries, as_json)
        if not is_free:
            warn(f"{folder / SWEEP_TABLE} is not written: a file of that name is there, which lmkit did not write.")
        elif is_saved:
            notice(f"Wrote {folder / SWEEP_TABLE}.")

    def _save(self, table: bytes | None) -> bool:
        """Write sweep.json, and the table if there is one. Returns False, with a warning, if that fails."""
        if table is not None:
            self._record.files = [SWEEP_TABLE]
        try:
            self._record.write()
            if table is not None:
                with atomic_write(self._record.folder / SWEEP_TABLE) as stream:
                    stream.write(table)
        except OSError as error:
            warn(f"Cannot write the sweep's files into {self._record.folder}: {error.strerror or error}.")
            return False
        return True
