"""Starting the ranks of one machine, and seeing that they all end."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from lmkit.data.parallel import usable_cores
from lmkit.distributed.job import ALIVE_FILE, LAUNCHER_FOLDER, LIFELINE, MEETING_FILE, SAVE_SECONDS, Job
from lmkit.distributed.stop_request import PASSED_ON_INTERRUPT, StopRequest
from lmkit.errors import RunError

_GRACE = 3.0  # seconds in which the other ranks may end by themselves after a failure
_AFTER_STOP = 20.0  # and after one has ended in order
_MEETING_NAME = "meeting"


def launch_ranks(count: int, argv: Sequence[str], task: Job | None = None, heartbeat_timeout: float = 0) -> int:
    """Run an lmkit command as `count` ranks on this machine, and return its exit status.

    `task` is this process's place in a SLURM job with one task a node, each of which starts `count` ranks.
    """
    lifeline, held = os.pipe()  # it closes when this process dies, however that happens
    first_rank = task.rank * count if task else 0
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="lmkit-") as folder, StopRequest() as stop:
        shared = _environment(count, task, folder) | {LIFELINE: str(lifeline)}
        try:
            for local_rank in range(count):
                env = shared | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
                command = [sys.executable, "-P", "-m", "lmkit", *argv]
                ranks.append(subprocess.Popen(command, env=env, pass_fds=[lifeline]))
            statuses = _watch(ranks, stop, _SignOfLife(Path(folder, ALIVE_FILE), heartbeat_timeout or _AFTER_STOP))
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()
            os.close(lifeline)
            os.close(held)
    return _outcome(statuses, stop.signal, first_rank)


def _environment(count: int, task: Job | None, folder: str) -> dict[str, str]:
    """Return the variables that all ranks of this machine get."""
    env = dict(os.environ) | {"LOCAL_WORLD_SIZE": str(count), LAUNCHER_FOLDER: folder}
    env.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // count, 1)))
    if task:
        host, _, port = task.endpoint.rpartition(":")
        return env | {"WORLD_SIZE": str(task.size * count), "MASTER_ADDR": host, "MASTER_PORT": port}
    env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return env | {"WORLD_SIZE": str(count), MEETING_FILE: str(Path(folder, _MEETING_NAME))}


class _SignOfLife:
    """Watches the file that the job's first rank touches, to tell a rank that is saving from one that is frozen."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._last_seen = -math.inf

    def is_recent(self) -> bool:
        if self._path.exists():
            self._path.unlink()
            self._last_seen = time.monotonic()
        return time.monotonic() - self._last_seen < self._timeout


def _watch(ranks: Sequence["subprocess.Popen[bytes]"], stop: StopRequest, first: _SignOfLife) -> list[int | None]:
    """Wait until all ranks have ended, or one has failed and the others have had their time. Returns the statuses."""
    deadline, passed_on = math.inf, False
    while None in (statuses := [process.poll() for process in ranks]):
        if stop.signal and not passed_on:
            passed_on = True
            for process in ranks:
                process.send_signal(PASSED_ON_INTERRUPT if stop.signal == signal.SIGINT else stop.signal)
        if ended := [status for status in statuses if status]:
            deadline = min(deadline, time.monotonic() + (_AFTER_STOP if min(ended) > 128 else _GRACE))
        may_be_saving = first.is_recent() and statuses[0] is None
        if time.monotonic() > deadline + (SAVE_SECONDS if may_be_saving else 0):
            break
        time.sleep(0.02)
    return statuses


def _outcome(statuses: Sequence[int | None], asked: signal.Signals | None, first_rank: int) -> int:
    for rank, status in enumerate(statuses, first_rank):
        if status is not None and status < 0:
            if asked and -status in (asked, PASSED_ON_INTERRUPT):  # before there was anything to save
                return 128 + asked
            message = f"Rank {rank} was killed by signal {-status}."
            if -status == signal.SIGKILL:
                message += " The system does that when memory runs out."
            elif -status == signal.SIGABRT:
                message += " NCCL's watchdog does that after an error or a timeout, which it prints above."
            raise RunError(f"{message} Run the same command to resume.")
    return 2 if 2 in statuses else min(filter(None, statuses), default=0)


def follow_launcher() -> None:
    """In a rank that the launcher has started: die with it, and leave Ctrl-C to it."""
    if LIFELINE not in os.environ:
        return
    lifeline, folder = int(os.environ.pop(LIFELINE)), Path(os.environ[LAUNCHER_FOLDER])
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        os.read(lifeline, 1)
        try:
            for name in (_MEETING_NAME, ALIVE_FILE):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
        finally:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
