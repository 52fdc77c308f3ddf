"""Runs the checks and timings in worker processes, with a time limit for each and a deadline for all."""

import collections
import contextlib
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.gpu.parts import FAILURES, Outcome, Part, Status
from benchmarks.gpu.worker import LOG, SHOW_STACKS

ROOT = Path(__file__).resolve().parents[2]
_LOG_LINES = 60
# With these, lmkit would take a worker for a rank of the job that this command was started in.
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _Worker:
    """A process that leads a process group, so that its ranks and its compilers can be killed with it."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        self._root = folder
        self.connection, theirs = multiprocessing.Pipe()
        inherited = [
            str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
        environment |= {
            "PYTHONPATH": os.pathsep.join([*inherited, str(ROOT), str(ROOT / "tests")]),
            "LMKIT_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            **variables,
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "benchmarks.gpu.worker", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, part: Part) -> None:
        """Send the worker a part to run, in a new empty folder."""
        self.part, self.started = part, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(prefix="part-", dir=self._root))
        (self._folder / LOG).touch()
        with contextlib.suppress(OSError):  # if the process has died, `poll` reports that
            self.connection.send((part.function, part.arguments, self._folder))

    def poll(self) -> Outcome | None:
        """Return the part's outcome, or None while it runs."""
        has_ended = self._process.poll() is not None
        if self.connection.poll():
            with contextlib.suppress(EOFError, OSError):
                return self.outcome(*self.connection.recv())
        if not has_ended:
            return None
        status = self._process.returncode
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        return self.outcome("crashed", f"Its process ended with {how}.")

    def show_stacks(self) -> None:
        """Have the process write into the part's log where each of its threads is."""
        self._process.send_signal(SHOW_STACKS)
        time.sleep(0.2)

    def outcome(self, status: Status, text: str, value: object = None) -> Outcome:
        """Return the current part's `Outcome`, with the end of its log if it did not pass."""
        lines = []
        if status not in ("passed", "skipped"):
            lines = (self._folder / LOG).read_text(errors="replace").splitlines()[-_LOG_LINES:]
            if self.part.then:
                text += " The parts that need it cannot run."
        return Outcome(self.part.name, status, text, time.monotonic() - self.started, value, "\n".join(lines))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.connection.close()

    def wait(self, until: float) -> None:
        """Wait for a killed process to release the GPU. One that is stuck in the driver is left behind."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(until - time.monotonic(), 0))


class Scheduler:
    """Runs parts in the order given, and passes each one's outcome to `record` as soon as it is known."""

    def __init__(self, folder: Path, record: Callable[[Outcome], None], is_stopped: Callable[[], bool]) -> None:
        self._folder, self._record, self._is_stopped = folder, record, is_stopped

    def run(
        self,
        parts: Sequence[Part],
        workers: int,
        deadline: float = math.inf,
        limit: float = math.inf,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Give every part an outcome by `deadline`, on `time.monotonic`. A part counts as hung after `limit` seconds.

        `variables` are added to the workers' environment.
        """
        waiting = collections.deque(parts)
        started: list[_Worker] = []
        idle: list[_Worker] = []
        busy: list[_Worker] = []
        try:
            while (waiting or busy) and time.monotonic() < deadline and not self._is_stopped():
                while waiting and len(busy) < workers:
                    if not idle:
                        started.append(_Worker(self._folder, variables or {}))
                        idle.append(started[-1])
                    busy.append(idle.pop())
                    busy[-1].start(waiting.popleft())
                wait([worker.connection for worker in busy], timeout=0.2)
                for worker in list(busy):
                    outcome = worker.poll()
                    if outcome is None and time.monotonic() - worker.started > limit:
                        worker.show_stacks()
                        outcome = worker.outcome("hung", f"It was killed after {limit:.0f} s.")
                    if outcome is None:
                        continue
                    self._record(outcome)
                    busy.remove(worker)
                    if outcome.status in FAILURES:  # after one error in a kernel, CUDA refuses a process all work
                        worker.kill()
                        started.remove(worker)
                        worker.wait(time.monotonic() + 2)
                    else:
                        idle.append(worker)
                    if outcome.status == "passed" and worker.part.then:
                        waiting.extend(worker.part.then(outcome.value))
            cause = "the command was stopped" if self._is_stopped() else "the time ran out"
            for worker in busy:
                worker.show_stacks()
                self._record(worker.outcome("out of time", f"It was running when {cause}."))
            for part in waiting:
                self._record(Outcome(part.name, "out of time", f"It had not had its turn when {cause}."))
        finally:
            for worker in started:
                worker.kill()
            until = time.monotonic() + 5
            for worker in started:
                worker.wait(until)
