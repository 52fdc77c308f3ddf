"""Detects a rank that has frozen, vanished or failed. Without this, a collective would wait for it for hours."""

import contextlib
import math
import os
import sys
import threading
from pathlib import Path

import torch.distributed as dist

from lmkit.distributed.failure import RESUME, Failure, FailureBoard
from lmkit.distributed.job import ALIVE_FILE, LAUNCHER_FOLDER, SAVE_SECONDS, Job

_NOTICE_SECONDS = 20.0  # in which the first rank may run into another rank's failure by itself, and start to save


class Heartbeat:
    """Ends this rank if another one has frozen, vanished or failed.

    Each rank increments a counter in the store and watches the next rank's counter.
    `store` must be a connection of its own. A connection serves one call at a time, so a process group that waits
    on it for a slow rank would silence the heartbeat. With a `timeout` of 0, only reported failures end the rank.
    """

    def __init__(self, store: dist.Store, board: FailureBoard, job: Job, timeout: float) -> None:
        self._store, self._board, self._job = store, board, job
        self._watched = (job.rank + 1) % job.size
        self._timeout = timeout or math.inf
        self._interval = min(1.0, self._timeout / 4)
        # Seconds are counted in waits, not read from a clock, so a job that is suspended as a whole goes on afterwards.
        self._rank_silence = self._store_silence = 0.0
        self._has_failed = False  # whether some rank has reported a failure
        self.may_save = False  # whether this rank saves a checkpoint after an error, and needs the time for it
        self._stopped = threading.Event()
        # Two threads, since a call to the store may hang too.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop sending and watching heartbeats."""
        self._stopped.set()
        for thread in self._threads:
            thread.join(self._interval)

    def _beat(self) -> None:
        seen = 0
        with contextlib.suppress(RuntimeError):  # the store's host is gone, and so are the beats
            while not self._stopped.wait(self._interval):
                self._store.add(f"beat/{self._job.rank}", 1)
                count = self._store.add(f"beat/{self._watched}", 0)
                self._store_silence = 0.0
                if count != seen:
                    seen, self._rank_silence = count, 0.0
                self._has_failed = self._board.first_status() is not None

    def _watch(self) -> None:
        since_failure = saving = 0.0
        self._tell_launcher()
        while not self._stopped.wait(self._interval):
            self._tell_launcher()
            self._rank_silence += self._interval
            self._store_silence += self._interval
            if self._has_failed:
                since_failure += self._interval
            is_silent = self._rank_silence >= self._timeout
            must_follow = self._has_failed and (not self.may_save or since_failure >= _NOTICE_SECONDS)
            if not is_silent and not must_follow:
                continue
            if self.may_save and _main_thread_handles_error() and saving < SAVE_SECONDS:
                saving += self._interval
            elif is_silent:
                self._report_silence()
            else:
                self._board.leave(Failure(f"error: Another rank has failed. {RESUME}", 1, is_consequence=True))

    def _report_silence(self) -> None:
        store_is_lost = self._store_silence > self._timeout / 2  # the watched rank may then be well
        silent = f"Rank {self._watched}"
        if store_is_lost:
            silent = f"The job's store, which the first rank or torchrun hosts at {self._job.endpoint},"
        message = f"error: {silent} has not answered for {self._timeout:g} s (--heartbeat-timeout). {RESUME}"
        self._board.leave(Failure(message, 1, is_consequence=True), store_is_lost)

    def _tell_launcher(self) -> None:
        """On rank 0, touch a file that shows the launching process that this rank is alive.

        After a failure, the launcher then gives the rank more time, since it may be saving a checkpoint.
        """
        if self._job.rank == 0 and LAUNCHER_FOLDER in os.environ:
            with contextlib.suppress(OSError):  # the folder goes with the launcher
                Path(os.environ[LAUNCHER_FOLDER], ALIVE_FILE).touch()


def _main_thread_handles_error() -> bool:
    """Return whether the main thread is in an `except` or `finally` block, where the trainer saves after an error."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return handled not in (None, (None, None, None))  # Python 3.11 gives a triple
