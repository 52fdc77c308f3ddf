"""Making batches ahead of their use, in a thread or in worker processes. The batches are the same either way."""

import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Self

import numpy as np

from lmkit.data.batching import Position
from lmkit.data.dataset import Batch, Dataset, make_batch
from lmkit.data.parallel import run_ahead
from lmkit.errors import RunError, UserError
from lmkit.plugins import import_user_dir, imported_user_dirs

_Job = tuple[np.ndarray, int, int]  # indices, seed, epoch
_dataset_of_worker: Dataset


class Loader:
    def __init__(self, dataset: Dataset, workers: int = 0, ahead: int = 0) -> None:
        self.dataset, self._workers, self._ahead = dataset, workers, max(ahead, workers)
        self._pool: Executor | None = None
        if workers:
            try:
                setup = (imported_user_dirs(), pickle.dumps(dataset))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{type(dataset).__name__} cannot be sent to a worker process: {error}. Use --num-workers 0."
                ) from error
            # Spawned, because a fork would copy the state of OpenMP's and CUDA's threads without the threads.
            self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, setup)
        elif ahead:
            self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def load(self, plan: Iterable[tuple[np.ndarray, Position]]) -> Iterator[tuple[Batch, Position]]:
        """The batch of each step of `epoch_batches`, with its position."""
        to_make, to_pair = itertools.tee(plan)
        jobs = ((indices, position.seed, position.epoch) for indices, position in to_make)
        make = _make_in_worker if self._workers else self._make
        batches = run_ahead(self._pool, make, jobs, self._ahead) if self._pool else map(make, jobs)
        try:
            yield from zip(batches, (position for _, position in to_pair), strict=True)
        except BrokenExecutor:
            raise RunError("A data worker died, perhaps for lack of memory. Lower --num-workers.") from None

    def _make(self, job: _Job) -> Batch:
        return make_batch(self.dataset, *job)


def _start_worker(user_dirs: list[str], pickled: bytes) -> None:
    global _dataset_of_worker
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the trainer decides when to stop
        signal.signal(number, signal.SIG_IGN)
    sys.stdout = sys.stderr  # standard output is for results
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for user_dir in user_dirs:
        import_user_dir(user_dir)
    _dataset_of_worker = pickle.loads(pickled)  # written a moment ago by the parent process


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _make_in_worker(job: _Job) -> Batch:
    return make_batch(_dataset_of_worker, *job)
