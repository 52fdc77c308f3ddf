"""How a rank ends after an error: the job reports each error once, and its ranks exit with the same status."""

import contextlib
import hashlib
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from lmkit.distributed.launcher import report_error
from lmkit.errors import RunError, UserError, describe_file_error
from lmkit.messages import printable

RESUME = "Run the same command to resume."
NETWORK_HINT = (
    "Check that all ranks have started, that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name an interface on which "
    "the machines reach one another, and that /dev/shm is large enough. NCCL_DEBUG=INFO shows what NCCL tries."
)

_BACKEND = re.compile(r"[Gg]loo|NCCL|nccl[A-Z]")
_LOST_PEER = re.compile(
    r"Connection (was likely )?(closed|reset)|Socket (unexpectedly )?closed|Broken pipe|ncclRemoteError"
    r"|remote process exited|communicator was aborted",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_STORE_WAIT = 10.0  # seconds for which a rank that is leaving waits for the store, or for the other ranks


class Failure(NamedTuple):
    """The message and the exit status with which a rank ends after an error."""

    message: str
    status: int  # 2 if the same command would fail again, and 1 if a restart may help
    is_consequence: bool = False  # whether it may only be the consequence of another rank's failure


def describe(error: BaseException, rank: int, step: str | None = None) -> Failure:
    """Turn an exception into a message and an exit status. `step` names the step of start-up that raised it."""
    failure = _classify(error, rank, step)
    if os.environ.get("LMKIT_TRACEBACK"):
        return failure._replace(message=_with_traceback(error, rank))
    return failure


def _classify(error: BaseException, rank: int, step: str | None) -> Failure:
    text = printable(str(error)).strip()
    if isinstance(error, UserError | RunError):
        return Failure(f"error: {text}", 2 if isinstance(error, UserError) else 1)
    if isinstance(error, KeyboardInterrupt):
        return Failure("Interrupted.", 128 + signal.SIGINT)
    if isinstance(error, BrokenPipeError):
        return Failure("Interrupted.", 128 + signal.SIGPIPE)
    if isinstance(error, OSError) and error.filename is not None:
        return Failure(f"error: {printable(describe_file_error(error))}", 2)
    from_backend = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _BACKEND.search(text))
    if not from_backend and not step:
        return Failure(_with_traceback(error, rank), 1)
    # A timeout at start-up comes from the network's settings. Later it comes from a rank that is stuck.
    if _LOST_PEER.search(text) or (not step and _TIMEOUT.search(text)):
        message = f"error: Rank {rank} has lost contact with another rank: {text}\n{RESUME}"
        return Failure(message, 1, is_consequence=True)
    if "EADDRINUSE" in text:  # a restarted job gets another port
        return Failure(f"error: {step} failed: {text}\nChoose another --distributed-port or MASTER_PORT.", 1)
    return Failure(f"error: {step or 'Communication between the ranks'} failed: {text}\n{NETWORK_HINT}", 2)


def _with_traceback(error: BaseException, rank: int) -> str:
    return f"[rank {rank}] " + "".join(traceback.format_exception(error)).rstrip()


def _with_time_limit(work: Callable[[], None]) -> None:
    """Run `work` in a thread, and wait at most 10 seconds. It may block on a full pipe or a frozen `dist.Store`."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(_STORE_WAIT)


class FailureBoard:
    """Shares the ranks' failures through the job's store, and ends this process after one. Any thread may use it.

    The process ends without Python's clean-up, which would wait for the other ranks.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._leaving = threading.Lock()  # never released: a second thread that wants to leave waits for the exit
        self._status, self._is_reported = 1, False

    def first_status(self) -> int | None:
        """Return the exit status of the job's first failure, or None if there has been none."""
        return int(self._store.get("failure")) if self._store.check(["failure"]) else None

    def leave(self, failure: Failure, store_is_lost: bool = False) -> NoReturn:
        """Print the failure unless another rank has explained it, and exit."""
        self._leaving.acquire()
        self._status = failure.status
        try:
            if not store_is_lost:
                _with_time_limit(lambda: self._share(failure))
            _with_time_limit(lambda: self._print(failure))
        finally:
            os._exit(self._status)

    def _print(self, failure: Failure) -> None:
        if not self._is_reported:
            self._is_reported = True
            report_error(failure.message)

    def _share(self, failure: Failure) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host is gone
            is_first_error = self._store.add("errors", 1) == 1
            # The same traceback from several ranks is one error.
            text = failure.message.removeprefix(f"[rank {self._rank}] ")
            is_new = self._store.add(hashlib.sha256(text.encode()).hexdigest(), 1) == 1
            if is_first_error or (is_new and not failure.is_consequence):
                self._print(failure)
            self._is_reported = True
            if is_first_error:
                # If the first error is a consequence, the rank that caused it is dead or frozen, and counts as gone.
                self._store.add("left", int(failure.is_consequence))
                self._store.set("failure", str(failure.status))
            # Wait until the first error is printed, since this rank's exit may get that rank killed.
            while (status := self.first_status()) is None:
                time.sleep(0.02)
            if failure.is_consequence:
                self._status = status
            self._store.add("left", 1)
            # The store may live in the first rank, and the others still have to read the status from it.
            while self._rank == 0 and self._store.add("left", 0) < self._size:
                time.sleep(0.02)
