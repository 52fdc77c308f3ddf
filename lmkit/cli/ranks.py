"""Where a command runs: in this process, as a rank of the job that it finds, or on ranks that it starts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lmkit.config.fields import options_of
from lmkit.config.resolve import Schema, resolve
from lmkit.config.schema import CommonConfig, DistributedConfig
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.training.distributed.job import find_job
from lmkit.training.distributed.launcher import launch_ranks

if TYPE_CHECKING:
    from lmkit.training.distributed.group import Group

_SCHEMA = Schema({"common": CommonConfig, "distributed_training": DistributedConfig}, {})


def on_ranks(
    argv: Sequence[str], early: Sequence[Setting], work: Callable[["Group"], int], all_devices: bool = True
) -> int:
    """`argv` is the command with its arguments. `all_devices`: without a number, there is a rank for each."""
    own = [setting for setting in early if setting.name in ("cpu", *options_of(DistributedConfig))]
    common, cfg = resolve(_SCHEMA, own).sections.values()
    job, count = find_job(cfg.distributed_port), cfg.distributed_world_size
    if job and count not in (None, job.size):
        raise UserError(f"--distributed-world-size is {count}, and the job has {job.size} ranks. Drop the flag.")
    if not job and count is None and all_devices and not common.cpu:
        from lmkit.training.device import accelerators

        count = accelerators()
    if not job and (count or 1) > 1:
        return launch_ranks(count, argv)

    from lmkit.training.device import default_device
    from lmkit.training.distributed.group import Group, joined

    if not job or job.size == 1:
        if cfg.ddp_backend == "fully_sharded":
            notice("--ddp-backend fully_sharded changes nothing with one rank.")
        return work(Group())
    with joined(job, cfg, default_device(common.cpu)) as group:
        return work(group)
