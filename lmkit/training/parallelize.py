"""Distributes a model over the ranks, with DDP or FSDP2."""

from collections.abc import Callable

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.schema import DistributedConfig
from lmkit.distributed.device import Device
from lmkit.distributed.group import Group
from lmkit.distributed.replicas import DataParallel, Replica
from lmkit.errors import UserError
from lmkit.memory import return_large_blocks
from lmkit.messages import warn
from lmkit.modules.deferred import deferring, materialize
from lmkit.training.objective import Objective


def build_for_ranks(build: Callable[[], Objective], start: Checkpoint | None, is_deferred: bool) -> Objective:
    """Call `build`, which makes the model and its criterion and loads the weights of `start`, and return its result.

    If `is_deferred`, the large weights are built on the meta device, so they take no memory until they are sharded.
    """
    if is_deferred:
        return_large_blocks()
        try:
            with deferring():
                return build()
        except UserError:
            raise
        except Exception as error:  # if deferring is not the cause, the ordinary build raises it again
            reason = f"{type(error).__name__}: {error}"
    if start:
        start.model = {name: materialize(weight) for name, weight in start.model.items()}
    objective = build()
    if is_deferred:
        warn(f"The model cannot be built on the meta device ({reason}), so each rank has built all of it in memory.")
    return objective


def is_sharded(cfg: DistributedConfig, group: Group) -> bool:
    """Return whether the options shard the model across several ranks with FSDP2."""
    return cfg.shard_count(group.size, group.local_size) > 1


def parallelize(objective: Objective, cfg: DistributedConfig, device: Device, group: Group, training: bool) -> Replica:
    """Move the model to the device, and wrap it in FSDP2 or DDP if there are several ranks.

    Its weights must be loaded, and equal on every rank. They may be on the meta device if the model `is_sharded`.
    DDP is used only for `training`, since evaluation has no gradients to add up.
    """
    if is_sharded(cfg, group):
        from lmkit.distributed.sharded import FullySharded  # importing FSDP takes a second

        return FullySharded(objective, device, group, cfg.shard_count(group.size, group.local_size))
    if group.size > 1 and training:
        return DataParallel(objective, device, group, cfg.bucket_cap_mb)
    return Replica(objective, device, group)
