"""Where a command runs: in this process, as a rank of the job that it finds, or on ranks that it starts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lmkit.config.fields import options_of
from lmkit.config.resolve import Schema, resolve
from lmkit.config.schema import CommonConfig, DistributedConfig
from lmkit.config.settings import Setting
from lmkit.distributed.job import Job, find_job
from lmkit.distributed.launcher import launch_ranks
from lmkit.errors import UserError
from lmkit.messages import notice, warn

if TYPE_CHECKING:
    from lmkit.distributed.group import Group

_SCHEMA = Schema({"common": CommonConfig, "distributed_training": DistributedConfig}, {})


def on_ranks(
    argv: Sequence[str], early: Sequence[Setting], work: Callable[["Group"], int], all_devices: bool = True
) -> int:
    """`argv` is the command with its arguments. `all_devices`: without a number, there is a rank for each."""
    common, cfg = _options(early)
    job = find_job(cfg.distributed_port)
    count = ranks_to_start(job, cfg.distributed_world_size, all_devices and not common.cpu)
    if count > 1:
        return launch_ranks(count, ["-m", "lmkit", *argv], job, cfg.heartbeat_timeout)

    from lmkit.distributed.device import default_device
    from lmkit.distributed.group import Group, joined

    if not job or job.size == 1:
        if cfg.is_sharded:
            notice(f"--ddp-backend {cfg.ddp_backend} changes nothing with one rank.")
        return work(Group())
    with joined(job, cfg, default_device(common.cpu)) as group:
        return work(group)


def planned_ranks(early: Sequence[Setting]) -> Job:
    """Return the job that a training command would have, without starting it. Its `rank` is 0 on one process only."""
    common, cfg = _options(early)
    job = find_job(cfg.distributed_port)
    count = ranks_to_start(job, cfg.distributed_world_size, not common.cpu)
    if job and count == 1:
        return job
    return Job(job.rank if job else 0, count * (job.size if job else 1), 0, "", count)


def _options(early: Sequence[Setting]) -> tuple[CommonConfig, DistributedConfig]:
    own = [setting for setting in early if setting.name in ("cpu", *options_of(DistributedConfig))]
    sections = resolve(_SCHEMA, own).sections
    return sections["common"], sections["distributed_training"]


def ranks_to_start(job: Job | None, world_size: int | None, all_devices: bool) -> int:
    """Return how many ranks this process stands for. With 1, it is a rank itself."""
    if not job or job.is_one_slurm_task_a_node:
        nodes = job.size if job else 1
        if world_size is None:
            return max(_accelerators(), 1) if all_devices else 1
        if world_size % nodes:
            raise UserError(
                f"--distributed-world-size is {world_size}, which the job's {nodes} nodes cannot share equally. "
                f"Give a multiple of {nodes}, or drop the flag."
            )
        return world_size // nodes
    if world_size not in (None, job.size):
        raise UserError(f"--distributed-world-size is {world_size}, and the job has {job.size} ranks. Drop the flag.")
    if all_devices and world_size is None and job.rank == 0 and 0 < (job.local_size or 0) < _accelerators():
        warn(
            f"The job uses {job.local_size} of this machine's {_accelerators()} GPUs. To use all, start a rank for "
            "each, with torchrun's --nproc-per-node or SLURM's --ntasks-per-node."
        )
    return 1


def _accelerators() -> int:
    from lmkit.distributed.device import accelerators  # which imports torch

    return accelerators()
