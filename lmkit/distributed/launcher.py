"""Starts the ranks of one machine as child processes, and makes sure that they all end."""

import atexit
import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from lmkit.data.parallel import usable_cores
from lmkit.distributed.job import ALIVE_FILE, ERROR_FILE, LAUNCHER_FOLDER, LIFELINE, RENDEZVOUS_FILE, SAVE_SECONDS, Job
from lmkit.distributed.output_relay import OutputRelay
from lmkit.distributed.stop_request import PASSED_ON_INTERRUPT, StopRequest
from lmkit.errors import RunError
from lmkit.messages import print_error

_SECONDS_AFTER_FAILURE = 3.0  # in which the other ranks may end by themselves once one has failed
_SECONDS_AFTER_STOP = 20.0  # the same, once one has stopped on a signal
_RENDEZVOUS_NAME = "rendezvous"


def launch_ranks(
    count: int,
    python_arguments: Sequence[str],
    job: Job | None = None,
    heartbeat_timeout: float = 0,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Run `count` ranks on this machine, and return their common exit status.

    Args:
        count: The number of ranks to start.
        python_arguments: What each rank's interpreter runs, such as `["-m", "lmkit", "train", ...]`.
        job: A SLURM job with one process on each node, each of which starts `count` ranks.
        heartbeat_timeout: The seconds without a heartbeat after which the first rank counts as frozen.
        variables: Environment variables to add for the ranks.
    """
    lifeline, held = os.pipe()  # it closes when this process dies, however that happens
    first_rank = job.rank * count if job else 0
    command = [sys.executable, "-P", *python_arguments]
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="lmkit-") as folder, StopRequest() as stop, OutputRelay() as relay:
        shared = _environment(count, job, folder) | {LIFELINE: str(lifeline), **(variables or {})}
        try:
            for local_rank in range(count):
                env = shared | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
                ranks.append(
                    subprocess.Popen(command, env=env, pass_fds=[lifeline], stdout=relay.stdout, stderr=relay.stderr)
                )
            first = _SignOfLife(Path(folder, ALIVE_FILE), heartbeat_timeout or _SECONDS_AFTER_STOP)
            statuses = _wait_for_ranks(ranks, stop, first, relay)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()
            os.close(lifeline)
            os.close(held)
    return _common_status(statuses, stop.signal, first_rank)


def _environment(count: int, job: Job | None, folder: str) -> dict[str, str]:
    """Return the environment variables for the `count` ranks that are started on this machine.

    `folder` is the launcher's temporary folder, which holds the rendezvous file if there is no multi-node `job`.
    """
    env = dict(os.environ) | {"LOCAL_WORLD_SIZE": str(count), LAUNCHER_FOLDER: folder}
    env.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // count, 1)))
    if job:
        host, _, port = job.endpoint.rpartition(":")
        return env | {"WORLD_SIZE": str(job.size * count), "MASTER_ADDR": host, "MASTER_PORT": port}
    env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return env | {"WORLD_SIZE": str(count), RENDEZVOUS_FILE: str(Path(folder, _RENDEZVOUS_NAME))}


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


def _wait_for_ranks(
    ranks: Sequence["subprocess.Popen[bytes]"], stop: StopRequest, first: _SignOfLife, relay: OutputRelay
) -> list[int | None]:
    """Wait for the ranks' processes, and return their exit statuses, with None for any that is still running.

    Once one rank has failed, the others get only a grace period, which is longer if rank 0 may be saving.
    """
    deadline, passed_on = math.inf, False
    while None in (statuses := [process.poll() for process in ranks]):
        relay.forward()
        if stop.signal and not passed_on:
            passed_on = True
            for process in ranks:
                process.send_signal(PASSED_ON_INTERRUPT if stop.signal == signal.SIGINT else stop.signal)
        if ended := [status for status in statuses if status]:
            grace = _SECONDS_AFTER_STOP if min(ended) > 128 else _SECONDS_AFTER_FAILURE
            deadline = min(deadline, time.monotonic() + grace)
        may_be_saving = first.is_recent() and statuses[0] is None
        if time.monotonic() > deadline + (SAVE_SECONDS if may_be_saving else 0):
            break
        time.sleep(0.02)
    return statuses


def _common_status(statuses: Sequence[int | None], asked: signal.Signals | None, first_rank: int) -> int:
    """Return one exit status for all ranks, or raise a `RunError` if a rank was killed by an unexpected signal."""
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
    if 2 in statuses:  # a user's mistake explains the other ranks' failures
        return 2
    return min(filter(None, statuses), default=0)


def follow_launcher() -> None:
    """If `launch_ranks` has started this process, make it exit when the launcher does, and ignore Ctrl-C."""
    if LIFELINE not in os.environ:
        return
    lifeline, folder = int(os.environ.pop(LIFELINE)), Path(os.environ[LAUNCHER_FOLDER])
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        os.read(lifeline, 1)
        try:
            for name in (_RENDEZVOUS_NAME, ALIVE_FILE):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
        finally:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def report_error(message: str) -> None:
    """Print a rank's error, or hand it to the Python call that has started the rank and will raise it."""
    if ERROR_FILE in os.environ:
        with contextlib.suppress(OSError), Path(os.environ[ERROR_FILE]).open("a", encoding="utf-8") as stream:
            print(message, file=stream, flush=True)
            return
    print_error(message)


def exit_rank(status: int) -> NoReturn:
    """End this process without Python's shutdown, during which torch's network threads could abort it."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
