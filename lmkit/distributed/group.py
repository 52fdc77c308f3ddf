"""The ranks of a run, and the small messages between them. A group of one needs no network."""

import contextlib
import dataclasses
import datetime
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lmkit.config.schema import DistributedConfig
from lmkit.distributed.failure import FailureBoard, describe
from lmkit.distributed.heartbeat import Heartbeat
from lmkit.distributed.job import Job
from lmkit.errors import RunError, UserError
from lmkit.messages import silence

T = TypeVar("T")

_RENDEZVOUS_TIMEOUT = datetime.timedelta(minutes=10)  # machines start at different times
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=2)  # for a rank that is busy; the heartbeat finds a dead one


@dataclasses.dataclass(frozen=True)
class Group:
    """The ranks of a run, with collectives for small Python values. All ranks must make the same calls."""

    rank: int = 0
    size: int = 1
    channel: Any = None  # a gloo process group on the CPU, so that a message never waits for a device
    # The number of ranks on each machine, by default `size`. It is the same on all ranks, and it is 0 if the
    # machines have unequal numbers of ranks or a machine's ranks are not consecutive.
    local_size: int = -1

    def __post_init__(self) -> None:
        if self.local_size < 0:
            object.__setattr__(self, "local_size", self.size)

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which logs and saves for all."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return the list of all ranks' values, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.channel)
        return values

    def from_first(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0 only, and return its result on every rank."""
        values: list[Any] = [make() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.channel)
        made: T = values[0]
        return made

    def highest(self, *numbers: float) -> list[float]:
        """Return the maximum of each number over all ranks. It also serves as a barrier."""
        if self.size == 1:
            return list(numbers)
        maxima = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self.channel)
        return maxima.tolist()

    def for_another_thread(self) -> "Group":
        """Return the same ranks with a new process group, since two threads cannot share a process group."""
        channel = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT) if self.size > 1 else None
        return dataclasses.replace(self, channel=channel)


@contextlib.contextmanager
def joined(job: Job, cfg: DistributedConfig, device: torch.device) -> Iterator[Group]:
    """Join the job as one of its ranks, and yield the group. An error in the block ends the process."""
    if dist.is_initialized():
        raise UserError(
            "torch.distributed already has a process group, and lmkit must create its own. Remove the call of "
            "init_process_group, or call destroy_process_group() first."
        )
    if job.rank:
        silence()
    store, heartbeat_store = _rendezvous(job)
    board = FailureBoard(heartbeat_store, job.rank, job.size)
    heartbeat = Heartbeat(heartbeat_store, board, job, cfg.heartbeat_timeout)
    group = _connect(job, cfg, device, store, board)
    heartbeat.may_save = group.is_first
    try:
        yield group
        group.highest(0)
    except BaseException as error:
        board.leave(describe(error, job.rank))
    heartbeat.stop()
    dist.destroy_process_group()


def _rendezvous(job: Job) -> tuple[dist.Store, dist.Store]:
    """Wait for all ranks, and return two separate connections to the job's store."""
    try:
        store, *_ = next(dist.rendezvous(job.address, job.rank, job.size, timeout=_RENDEZVOUS_TIMEOUT))
        prefix = _agree_on_prefix(store, job)
        return dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, store.clone())
    except (RuntimeError, ValueError) as error:
        failure = describe(error, job.rank, f"The rendezvous of rank {job.rank} of {job.size} at {job.endpoint}")
        error_class = UserError if failure.status == 2 else RunError
        raise error_class(failure.message.removeprefix("error: ")) from error


def _connect(job: Job, cfg: DistributedConfig, device: torch.device, store: dist.Store, board: FailureBoard) -> Group:
    """Create the process groups. What is wrong with the network shows here, before a model is built."""
    step = "Connecting the ranks"
    # On an interface that drops their packets, the backends would wait as long as for a busy rank.
    too_long = TimeoutError(f"there is no connection after {_RENDEZVOUS_TIMEOUT.total_seconds():g} s")
    timer = threading.Timer(_RENDEZVOUS_TIMEOUT.total_seconds(), board.leave, [describe(too_long, job.rank, step)])
    timer.start()
    try:
        backend = cfg.distributed_backend if device.type != "cpu" else None
        backend = backend or dist.get_default_backend_for_device(device)
        uses_nccl = "nccl" in backend.lower()
        dist.init_process_group(
            backend,
            store=store,
            rank=job.rank,
            world_size=job.size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if uses_nccl else None,  # NCCL then starts at once, and never guesses a rank's GPU
        )
        if uses_nccl:  # it opens its shared memory and its links only for the first collective
            probe = torch.zeros(1, device=device)
            dist.all_reduce(probe)
            probe.item()
        group = Group(job.rank, job.size).for_another_thread()
        return dataclasses.replace(group, local_size=common_local_size(group.gather(job.local_size)))
    except BaseException as error:
        board.leave(describe(error, job.rank, step))
    finally:
        timer.cancel()


def common_local_size(local_sizes: list[int | None]) -> int:
    """Return the number of ranks on each machine, or 0 if the machines differ in it.

    `local_sizes` has each rank's count for its own machine. None means unknown, and is taken as the world size.
    """
    size = len(local_sizes)
    distinct = {size if each is None else each for each in local_sizes}
    if len(distinct) > 1:
        return 0
    local_size = distinct.pop()
    return local_size if local_size > 0 and size % local_size == 0 else 0


def _agree_on_prefix(store: dist.Store, job: Job) -> str:
    """Return a random prefix for this launch's keys in `store`, the same on all ranks.

    It is needed because, after a restart, torchrun's store still holds the old keys.
    """
    token = secrets.token_hex(8)
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    if job.rank == 0:
        store.set("lmkit/call", token)
    while time.monotonic() < deadline:
        call = store.get("lmkit/call").decode()
        store.set(f"lmkit/answer/{job.rank}", f"{call} {token}")
        if job.rank == 0:
            answers = [store.get(f"lmkit/answer/{rank}").decode() for rank in range(job.size)]
            if all(answer.startswith(token) for answer in answers):
                store.set("lmkit/present", " ".join(answers))
        if store.check(["lmkit/present"]):
            present = store.get("lmkit/present").decode().split()  # for each rank, the first's token and its own
            if token in present[1::2]:
                return present[0]
        time.sleep(0.02)
    raise RuntimeError("not all ranks have come")
