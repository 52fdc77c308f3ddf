"""Makes idle CPU threads sleep while other programs want the cores, and spin while the machine is quiet.

Between two operations, OpenMP's threads spin for milliseconds, since waking one takes longer than many operations do.
On a shared machine, a spinning thread keeps the core from the very thread that it waits for.

`OMP_WAIT_POLICY` is read only once, when torch is imported. But GNU OpenMP also cuts its spinning short whenever it has
more threads than the machine has cores. So while the machine is busy, this module keeps a spare team of sleeping
threads. The number of working threads stays the same, and so does every bit of the results.
"""

import contextlib
import os
import threading
import time
from pathlib import Path

from lmkit.kernels._native import start_spare_team

_INTERVAL = 0.2  # seconds between two looks at the machine
_BUSY = 0.15  # the machine is busy if threads have waited for a core for this share of the time
_CALM_SECONDS = 2.0  # it counts as quiet again after this long
_THREADS = Path("/proc/self/task")


def seconds_without_a_core() -> float:
    """Return how long this process's threads have been ready to run but had no core. Only Linux tells that."""
    nanoseconds = 0
    for path in _THREADS.glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):  # the thread has just ended
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


class IdleThreads:
    """Decides whether the process's idle threads spin or sleep. Call `adapt` often while they are in use."""

    def __init__(self) -> None:
        self._looked_at, self._waited = time.monotonic(), seconds_without_a_core()
        self._busy_until = 0.0
        self._release: threading.Event | None = None  # ends the spare team
        self._is_users_choice = bool({"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys())

    @property
    def are_sleeping(self) -> bool:
        """Whether idle threads go to sleep at once."""
        return self._release is not None

    def adapt(self) -> None:
        """If it is time for another look at the machine, switch between spinning and sleeping as needed."""
        now = time.monotonic()
        if now < self._looked_at + _INTERVAL or self._is_users_choice:
            return
        waited = seconds_without_a_core()
        if waited - self._waited > _BUSY * (now - self._looked_at):
            self._busy_until = now + _CALM_SECONDS
        self._looked_at, self._waited = now, waited
        is_busy = now < self._busy_until
        if is_busy and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=_keep_spare_team, args=[self._release], name="spare team", daemon=True).start()
        elif not is_busy and self._release is not None:
            self._release.set()
            self._release = None


def _keep_spare_team(release: threading.Event) -> None:
    start_spare_team()  # OpenMP keeps a team for as long as the thread that started it
    release.wait()
