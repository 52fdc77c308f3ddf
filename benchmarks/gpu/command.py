"""Check lmkit on this machine's GPUs, time it beside transformers, and write a report.

It needs no network and no data. Without a GPU it runs on the CPU, at small sizes. The exit status is 1 if a part
failed, crashed or hung, else 3 if a part ran out of time, and else 0. Speeds do not change it.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu import plan, report
from benchmarks.gpu.parts import FAILURES, Outcome
from benchmarks.gpu.scheduler import Scheduler
from lmkit.data.parallel import usable_cores
from lmkit.errors import UserError
from lmkit.files import write_output

DEFAULT_REPORT = Path("gpu-report.md")

# Shares of the time budget.
_CHECKS_END = 0.58  # the timings get the rest, and whatever the checks leave
_TIMINGS_END = 0.97  # what remains is for ending the workers and writing the report
_ONE_PART = 0.3  # a part that takes longer counts as hung

# The checks run side by side, so each keeps to one core.
_ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks gpu", description=__doc__)
    parser.add_argument("--report", type=Path, help=f"the file to write or replace (default: {DEFAULT_REPORT})")
    parser.add_argument("--seconds", type=float, default=480, help="the time budget (default: 480)")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(max(usable_cores() * 3 // 4, 1), 12),
        help="the processes that run checks side by side on the first GPU (default: 3 for 4 cores, at most 12)",
    )
    options = parser.parse_args(argv)
    if not 0 < options.seconds < math.inf or options.workers < 1:
        parser.error("--seconds and --workers must be positive numbers.")
    path = options.report or DEFAULT_REPORT
    if options.report is None and _is_taken(DEFAULT_REPORT):
        parser.error(f"{DEFAULT_REPORT} is not a report of this command. Move it, or name a file with --report.")
    if path.is_dir() or not (path.exists() or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        parser.error(f"Cannot write {path}. Give --report a file in a folder that you can write to.")
    return options


def _is_taken(path: Path) -> bool:
    """Return whether something other than an earlier report has this path."""
    return os.path.lexists(path) and not report.is_report(path)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Yield the list of the signals that have asked the command to stop."""
    received: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stops.append(signal.SIGHUP)
    before = {stop: signal.signal(stop, lambda number, frame: received.append(number)) for stop in stops}
    try:
        yield received
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not cost the report
        print(text, flush=True)


def _save(text: str, named: Path | None) -> bool:
    """Write the report, or else print it and return False."""
    path = named or DEFAULT_REPORT
    try:
        if named is None and _is_taken(path):
            raise UserError(f"Another file has taken the name {path}.")
        with write_output(path, "--report") as stream:
            stream.write(text.encode(errors="backslashreplace"))
    except (UserError, BrokenPipeError) as error:
        _say(text)
        print(f"error: {error} The report is on standard output.", file=sys.stderr)
        return False
    _say(f"The report is in {path}.")
    return True


def main(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    start, options = time.monotonic(), _parse(argv)
    outcomes: list[Outcome] = []

    def record(outcome: Outcome) -> None:
        outcomes.append(outcome)
        _say(f"{time.monotonic() - start:4.0f} s  {outcome.status:<11}  {outcome.name}: {outcome.text}")

    with _noting_signals() as signals, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scheduler = Scheduler(Path(folder), record, is_stopped=lambda: bool(signals))
        budget, limit = options.seconds, _ONE_PART * options.seconds
        scheduler.run(plan.checks(), options.workers, start + _CHECKS_END * budget, limit, _ONE_CORE)
        scheduler.run(plan.timings(), 1, start + _TIMINGS_END * budget, limit)
        _say(report.summary(outcomes))
        is_saved = _save(report.render(outcomes, time.monotonic() - start, budget), options.report)
    statuses = {outcome.status for outcome in outcomes}
    if signals:
        return 128 + signals[0]
    if statuses.intersection(FAILURES) or not is_saved:
        return 1
    return 3 if "out of time" in statuses else 0
