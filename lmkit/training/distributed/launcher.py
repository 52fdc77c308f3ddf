"""Starting the ranks of one machine, and seeing that they all end."""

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
from lmkit.errors import RunError
from lmkit.training.distributed.job import LIFELINE, MEETING_FILE
from lmkit.training.stop_request import PASSED_ON_INTERRUPT, StopRequest

_GRACE = 3.0  # seconds in which the other ranks may end by themselves after a failure
_AFTER_STOP = 20.0  # and after one has ended in order


def launch_ranks(count: int, argv: Sequence[str]) -> int:
    """Run an lmkit command as `count` ranks, and give its exit status."""
    lifeline, held = os.pipe()  # it closes when this process dies, however that happens
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="lmkit-") as folder, StopRequest() as stop:
        defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        shared = {"WORLD_SIZE": str(count), MEETING_FILE: str(Path(folder, "meeting")), LIFELINE: str(lifeline)}
        shared["LOCAL_WORLD_SIZE"] = str(count)
        try:
            for rank in range(count):
                env = defaults | dict(os.environ) | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                command = [sys.executable, "-P", "-m", "lmkit", *argv]
                ranks.append(subprocess.Popen(command, env=env, pass_fds=[lifeline]))
            statuses = _watch(ranks, stop)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()
            os.close(lifeline)
            os.close(held)
    return _outcome(statuses, stop.signal)


def _watch(ranks: Sequence["subprocess.Popen[bytes]"], stop: StopRequest) -> list[int | None]:
    deadline, passed_on = float("inf"), False
    while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if stop.signal and not passed_on:
            passed_on = True
            for process in ranks:
                process.send_signal(PASSED_ON_INTERRUPT if stop.signal == signal.SIGINT else stop.signal)
        if ended := [status for status in statuses if status]:
            deadline = min(deadline, time.monotonic() + (_AFTER_STOP if min(ended) > 128 else _GRACE))
        time.sleep(0.02)
    return statuses


def _outcome(statuses: Sequence[int | None], asked: signal.Signals | None) -> int:
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            if asked and -status in (asked, PASSED_ON_INTERRUPT):  # before there was anything to save
                return 128 + asked
            cause = " The system does that when memory runs out." * (-status == signal.SIGKILL)
            raise RunError(f"Rank {rank} was killed by signal {-status}.{cause} Run the same command to resume.")
    return 2 if 2 in statuses else min(filter(None, statuses), default=0)


def follow_launcher() -> None:
    """In a rank that the launcher has started: die with it, and leave Ctrl-C to it."""
    if LIFELINE not in os.environ:
        return
    lifeline, meeting = int(os.environ.pop(LIFELINE)), Path(os.environ[MEETING_FILE])
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        os.read(lifeline, 1)
        try:
            meeting.unlink(missing_ok=True)
            meeting.parent.rmdir()
        finally:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
