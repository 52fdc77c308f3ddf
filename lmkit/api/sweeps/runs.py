"""Finding the runs in a folder, and reading their options, their logs and how they have ended."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from lmkit.api.sweeps.record import SWEEP_RECORD, PlannedRun, SweepRecord
from lmkit.checkpoint.run_record import METRICS, RECORD, read_record
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import warn
from lmkit.ownership import note_input
from lmkit.training.results import results_of

Rows = list[dict[str, Any]]


@dataclasses.dataclass
class LoggedRun:
    """A run, as its save folder describes it.

    Attributes:
        folder: The save folder.
        status: "finished", "failed", "unfinished", "not started" or "unreadable".
        reason: A sentence on a status other than "finished", or "".
        record: The content of its run.json. It is empty if training has not started.
        overrides: The values that a Hydra sweep has given it, if it is a job of one.
        rows: The rows of its metrics.jsonl.
    """

    folder: Path
    status: str
    reason: str = ""
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    overrides: dict[str, Any] | None = None
    rows: Rows = dataclasses.field(default_factory=list)

    def best_results(self) -> dict[str, Any]:
        """Return the results of the validation that chose checkpoint_best.pt, and its `update`, or {} without one.

        The metrics of a second or later validation split are named `SPLIT_METRIC`.
        """
        metric = self.record["config"]["checkpoint"]["best_checkpoint_metric"]
        scored = [row for row in self.rows if row.get(f"best_{metric}") is not None]
        best = next((row for row in scored if row.get(metric) == scored[-1][f"best_{metric}"]), None)
        if best is None:
            return {}
        results = results_of(best)
        for row in self.rows:
            is_validation = "gnorm" not in row  # the split "train" can be validated too
            if is_validation and row["num_updates"] == best["num_updates"] and row["split"] != best["split"]:
                results |= {f"{row['split']}_{name}": value for name, value in results_of(row).items()}
        return results | {"update": best["num_updates"]}


def find_runs(folder: Path) -> list[LoggedRun]:
    """Return the runs in a folder and its sub-folders, with the jobs of a sweep there that have not started."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the folder that holds the runs' save folders.")
    found: dict[str, tuple[Path, PlannedRun | None]] = {}  # by real path
    visited = set()
    for name, subfolders, files in os.walk(folder, followlinks=True):
        here, real = Path(name), os.path.realpath(name)
        if real in visited:  # a second link to one folder
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(each for each in subfolders if not each.startswith("."))
        if METRICS in files or (RECORD in files and _is_lmkits_record(here)):
            found.setdefault(real, (here, None))
        if SWEEP_RECORD in files:
            note_input(here / SWEEP_RECORD)
            with contextlib.suppress(UserError):  # it is another program's
                found |= {
                    os.path.realpath(here / job.folder): (here / job.folder, job) for job in SweepRecord(here).jobs
                }
    if not found:
        raise UserError(f"{folder} holds no run: there is no {METRICS} in it or below it.")
    return [read_run(path, job) for path, job in found.values()]


def _is_lmkits_record(folder: Path) -> bool:
    try:
        return bool(read_record(folder))
    except UserError:
        return False


def read_run(folder: Path, job: PlannedRun | None = None) -> LoggedRun:
    """Read a save folder. `job` is its entry in a sweep.json, if it has one."""
    run = LoggedRun(folder, "not started", overrides=job.overrides if job else None)
    log = folder / METRICS
    note_input(log)
    note_input(folder / RECORD)
    if _is_lmkits_record(folder):
        run.record = read_record(folder)
    try:
        run.rows = read_log(log) if log.exists() else []
    except UserError as error:
        run.status, run.reason = "unreadable", str(error)
        return run
    launches = len(run.record["earlier"]) + 1 if run.record else 0
    if job and job.error and job.launches == launches:
        run.status, run.reason = "failed", job.error
    elif run.record:
        run.status, run.reason = _outcome(run.record, run.rows)
    elif log.exists():
        run.status, run.reason = "unreadable", f"It has no {RECORD} of lmkit's, so its options are unknown."
    return run


def _outcome(record: dict[str, Any], rows: Rows) -> tuple[str, str]:
    """Return the `status` and the `reason` of a run that has started training."""
    status = record.get("status") or ("finished" if _has_reached_a_limit(record["config"], rows) else "running")
    if status in ("finished", "failed"):
        return status, record.get("reason", "")
    if status == "stopped":
        return "unfinished", record["reason"]
    logged = f"after update {rows[-1]['num_updates']:.0f}" if rows else "before its first row"
    return "unfinished", f"It is still running, or was killed. Its log ends {logged}."


def _has_reached_a_limit(config: dict[str, Any], rows: Rows) -> bool:
    """Return whether the log reaches the end of the run. Older versions of lmkit did not record that in run.json."""
    if not rows:
        return False
    limits, saving, last = config["optimization"], config["checkpoint"], rows[-1]
    best = f"best_{saving['best_checkpoint_metric']}"
    scores = [row[best] for row in rows if best in row]
    return bool(
        0 < limits["max_update"] <= last["num_updates"]
        or (last["split"] != "train" and 0 < limits["max_epoch"] <= last["epoch"])
        or (scores and 0 < saving["patience"] < scores.count(scores[-1]))
    )


def read_log(path: Path) -> Rows:
    """Return the rows of a metrics.jsonl. A last line that is cut short is left out, with a warning."""
    lines = [(number, line) for number, line in TextFile(path).lines() if line.strip()]
    rows = []
    for number, line in lines:
        try:
            row = json.loads(line)
            rows.append(
                row | {"split": str(row["split"]).removesuffix("_tail"), "num_updates": float(row["num_updates"])}
            )
        except (ValueError, LookupError, TypeError, RecursionError):
            if number != lines[-1][0] or not rows:
                raise UserError(f"{path}, line {number} is not a row of lmkit's log. Mend or remove it.") from None
            warn(f"{path}, line {number} is cut short, as by a run that is still writing, and is left out.")
    return rows
