"""`lmkit.summarize`, and the work of `lmkit-summarize`: the mean and the spread of each setting's results."""

import os
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from lmkit.api.isolation import call_isolated
from lmkit.api.request import Outcome
from lmkit.api.sweeps.groups import RunGroup, group_runs
from lmkit.api.sweeps.runs import LoggedRun, find_runs
from lmkit.api.sweeps.table import Summary, to_csv
from lmkit.errors import UserError
from lmkit.files import write_output
from lmkit.messages import notice
from lmkit.ownership import output_path

_PathLike = str | os.PathLike[str]


def summarize(folder: _PathLike | Iterable[_PathLike], *, output: _PathLike | None = None) -> list[dict[str, Any]]:
    """Return the validation results of the runs in a folder, averaged over the runs that differ only in their seed.

    There is a dict for each setting. Its `setting` has the options that tell it from the others, and `runs` is the
    number of its runs. `averaged` of them have finished, and count with the validation of their best checkpoint.
    `mean` and `std` have each metric's mean and sample standard deviation, which is None for a single run.
    `left_out` has the `folder`, the `status` and the `reason` of each other run.

    Args:
        folder: A folder that holds save folders, at any depth, or a list of such folders.
        output: A .csv file into which the table is also written.

    Raises:
        UserError: A folder holds no run, or the output cannot be written.
    """
    folders = [os.fspath(each) for each in ([folder] if isinstance(folder, str | os.PathLike) else folder)]

    def work() -> Outcome:
        return Outcome(value=run_summary(folders, None if output is None else os.fspath(output)))

    summaries: list[Summary] = call_isolated(work, uses_torch=False)
    return summaries


def run_summary(folders: Sequence[str], output: str | None) -> list[Summary]:
    """Do what `lmkit.summarize` describes."""
    path = None if output is None else output_path(output, "--output")
    if path and path.suffix.lower() != ".csv":
        raise UserError(f"--output {output} must end in .csv.")
    if not folders:
        raise UserError("Name the folder that holds the runs' save folders.")
    runs = {run.folder.resolve(): run for each in folders for run in find_runs(output_path(each, "FOLDER"))}
    summaries = summarize_runs(list(runs.values()))
    if path:
        with write_output(path, "--output") as stream:
            stream.write(to_csv(summaries))
        notice(f"Wrote {output}.")
    return summaries


def summarize_runs(runs: Sequence[LoggedRun]) -> list[Summary]:
    """Return a dict for each setting among the runs, as `lmkit.summarize` does."""
    return [_summarize(group) for group in group_runs(runs)]


def _summarize(group: RunGroup) -> Summary:
    results, left_out = [], []
    for run in group.runs:
        if run.status == "finished" and (best := run.best_results()):
            results.append(best)
        else:
            reason = "It has no validation with a finite score." if run.status == "finished" else run.reason
            left_out.append({"folder": str(run.folder), "status": run.status, "reason": reason})
    mean: dict[str, float | None] = {}
    std: dict[str, float | None] = {}
    for metric in dict.fromkeys(name for each in results for name in each):
        values = [each[metric] for each in results if isinstance(each.get(metric), int | float)]
        is_complete = len(values) == len(results)  # a NaN is logged as null, and the others alone would mislead
        mean[metric] = statistics.fmean(values) if is_complete else None
        std[metric] = statistics.stdev(values) if is_complete and len(values) > 1 else None
    counts = {"runs": len(group.runs), "averaged": len(results)}
    return {"split": "sweep", "setting": group.setting, **counts, "mean": mean, "std": std, "left_out": left_out}
