"""One clock and one memory gauge for every toolkit, both outside its process."""

import dataclasses
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

LMKIT = [sys.executable, "-m", "lmkit"]
WARM_UP = 2  # updates that are not timed

Command = Sequence[str | Path]

_UPDATE = re.compile(r'"num_updates": "?(\d+)')


def gigaflop_of(row: Mapping[str, Any]) -> float:
    """Return lmkit's count of the useful arithmetic in the updates that a row of its log covers."""
    return float(row["gflops"] * row["ntokens"] / row["wps"])


@dataclasses.dataclass
class Measurement:
    seconds: float
    peak_mb: float  # resident, of the largest single process
    logged_at: dict[int, float]  # when each update's row appeared
    output: str

    @property
    def last_row(self) -> dict[str, Any]:
        return dict(json.loads([line for line in self.output.splitlines() if line.startswith('{"')][-1]))

    @property
    def gflops(self) -> float:
        """lmkit's count of an update's useful arithmetic, over the time on this clock."""
        return gigaflop_of(self.last_row) / self.seconds_per_update

    @property
    def seconds_per_update(self) -> float:
        times = [at for update, at in sorted(self.logged_at.items()) if update >= WARM_UP]
        return statistics.median(after - before for before, after in itertools.pairwise(times))


def measure(command: Command, folder: Path) -> Measurement:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    lines: list[str] = []
    logged_at: dict[int, float] = {}
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    for line in process.stdout or ():
        lines.append(line)
        if match := _UPDATE.search(line):
            logged_at.setdefault(int(match[1]), time.perf_counter())
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{''.join(lines[-30:])}")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Measurement(time.perf_counter() - start, peak, logged_at, "".join(lines))


def take_turns(commands: Mapping[str, Command], folder: Path, rounds: int) -> dict[str, list[Measurement]]:
    runs: dict[str, list[Measurement]] = {name: [] for name in commands}
    for turn, (name, command) in itertools.product(range(rounds), commands.items()):
        runs[name].append(measure(command, folder))
        print(f"round {turn + 1}, {name}: {runs[name][-1].seconds:.0f} s", file=sys.stderr)
    return runs


def fastest(name: str, commands: Sequence[Command], folder: Path, speed_of: Callable[[Measurement], float]) -> Command:
    """Run each of a toolkit's commands once, and return the one with the highest speed."""
    speeds = [speed_of(measure(command, folder)) for command in commands]
    for number, speed in enumerate(speeds, start=1):
        print(f"trial {number} of {len(speeds)}, {name}: {speed:.1f} a second", file=sys.stderr)
    return commands[speeds.index(max(speeds))]


def median_seconds(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> list[float]:
    """For two functions of this process, which take turns."""
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for function, column in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            function()
            column.append(time.perf_counter() - start)
    return [statistics.median(column) for column in times]
