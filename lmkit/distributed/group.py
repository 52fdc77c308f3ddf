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

_MEETING = datetime.timedelta(minutes=10)  # machines start at different times
_PATIENCE = datetime.timedelta(hours=2)  # for a rank that is alive and busy; the heartbeat finds the others


@dataclasses.dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    channel: Any = None  # a process group on the host, so that a message never waits for a device
    # The number of ranks on each machine, by default `size`. It is the same on all ranks, and it is 0 if the
    # machines have unequal numbers of ranks or a machine's ranks are not consecutive.
    local_size: int = -1

    def __post_init__(self) -> None:
        if self.local_size < 0:
            object.__setattr__(self, "local_size", self.size)

    @property
    def is_first(self) -> bool:
        """The first rank logs and saves for all."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.channel)
        return values

    def from_first(self, make: Callable[[], T]) -> T:
        """What the first rank makes, on every rank."""
        values: list[Any] = [make() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.channel)
        made: T = values[0]
        return made

    def highest(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        found = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.channel)
        return found.tolist()

    def for_another_thread(self) -> "Group":
        channel = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None
        return dataclasses.replace(self, channel=channel)


@contextlib.contextmanager
def joined(job: Job, cfg: DistributedConfig, device: torch.device) -> Iterator[Group]:
    """Be a rank of the job. An error inside the block ends the process, so that the others see it gone."""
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
        store, *_ = next(dist.rendezvous(job.address, job.rank, job.size, timeout=_MEETING))
        prefix = _session(store, job)
        return dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, store.clone())
    except (RuntimeError, ValueError) as error:
        failure = describe(error, job.rank, f"The rendezvous of rank {job.rank} of {job.size} at {job.endpoint}")
        kind = UserError if failure.status == 2 else RunError
        raise kind(failure.message.removeprefix("error: ")) from error


def _connect(job: Job, cfg: DistributedConfig, device: torch.device, store: dist.Store, board: FailureBoard) -> Group:
    """Create the process groups. What is wrong with the network shows here, before a model is built."""
    step = "Connecting the ranks"
    # On an interface that drops their packets, the backends would wait as long as for a busy rank.
    too_long = TimeoutError(f"there is no connection after {_MEETING.total_seconds():g} s")
    timer = threading.Timer(_MEETING.total_seconds(), board.leave, [describe(too_long, job.rank, step)])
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
            timeout=_PATIENCE,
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
    """Return `Group.local_size`, given the `Job.local_size` of every rank."""
    size = len(local_sizes)
    first, *others = {size if each is None else each for each in local_sizes}
    return 0 if others or first <= 0 or size % first else first


def _session(store: dist.Store, job: Job) -> str:
    """A prefix that only this launch has. After a restart, torchrun's store still holds the last one's addresses."""
    own, deadline = secrets.token_hex(8), time.monotonic() + _MEETING.total_seconds()
    if job.rank == 0:
        store.set("lmkit/call", own)
    while time.monotonic() < deadline:
        call = store.get("lmkit/call").decode()
        store.set(f"lmkit/answer/{job.rank}", f"{call} {own}")
        if job.rank == 0:
            answers = [store.get(f"lmkit/answer/{rank}").decode() for rank in range(job.size)]
            if all(answer.startswith(own) for answer in answers):
                store.set("lmkit/present", " ".join(answers))
        if store.check(["lmkit/present"]) and own in (present := store.get("lmkit/present").decode()).split()[1::2]:
            return present.partition(" ")[0]
        time.sleep(0.02)
    raise RuntimeError("not all ranks have come")
