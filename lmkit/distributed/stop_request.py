"""Signals that ask a run to save and stop."""

import contextlib
import contextvars
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from lmkit.distributed.job import LAUNCHER_FOLDER

# A terminal sends Ctrl-C to the launcher and to its ranks alike. Ranks ignore it, and get this from the launcher.
PASSED_ON_INTERRUPT = signal.SIGUSR2

_recorded: contextvars.ContextVar[list[signal.Signals]] = contextvars.ContextVar("recorded_signals")


@contextlib.contextmanager
def recording_signals() -> Iterator[list[signal.Signals]]:
    """Yield a list that collects the stop signals, such as SIGTERM, that any `StopRequest` in the block receives.

    It includes a signal that came too late to stop the work.
    """
    token = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(token)


class StopRequest:
    """A context that records a stop signal in `signal` and carries on. A second Ctrl-C raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
            return self
        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGXCPU, PASSED_ON_INTERRUPT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run goes on
            numbers.append(signal.SIGHUP)
        if LAUNCHER_FOLDER not in os.environ:
            numbers.append(signal.SIGINT)
        for number in numbers:
            if signal.getsignal(number) is not None:  # a handler that C code has installed could not be put back
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.signal:
            _recorded.get([]).append(self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = signal.SIGINT if number == PASSED_ON_INTERRUPT else signal.Signals(number)
