"""Noticing a rank that has frozen or vanished, for which a collective would wait for half an hour."""

import contextlib
import os
import sys
import threading

import torch.distributed as dist

_BEAT = 1.0  # seconds


class Heartbeat:
    """Each rank counts up in the store and watches the next one's count, so the load grows only with the ranks."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._watched, self._timeout = store, rank, (rank + 1) % size, timeout
        self._stopped, self._missed = threading.Event(), 0
        # Two threads, since a call to the store may hang too.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._judge)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(_BEAT)

    def _beat(self) -> None:
        seen = 0
        while not self._stopped.wait(_BEAT):
            with contextlib.suppress(RuntimeError):  # the store's host is gone, and so are the beats
                self._store.add(f"beat/{self._rank}", 1)
                if (count := self._store.add(f"beat/{self._watched}", 0)) != seen:
                    seen, self._missed = count, 0

    def _judge(self) -> None:
        """It counts its own waits and reads no clock, so a job that is suspended as a whole goes on afterwards."""
        while not self._stopped.wait(_BEAT):
            self._missed += 1
            if self._missed * _BEAT > self._timeout:
                message = f"Rank {self._watched} has not answered for {self._timeout:g} s (--heartbeat-timeout)"
                print(f"error: {message}. Run the same command to resume.", file=sys.stderr, flush=True)
                os._exit(1)
