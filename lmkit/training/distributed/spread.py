"""The choice of how a model is spread over the ranks."""

from lmkit.config.schema import DistributedConfig
from lmkit.training.device import Device
from lmkit.training.distributed.group import Group
from lmkit.training.distributed.replicas import DataParallel, Replica
from lmkit.training.objective import Objective


def spread(objective: Objective, cfg: DistributedConfig, device: Device, group: Group, training: bool) -> Replica:
    """The objective must have its weights, the same on every rank."""
    if group.size > 1 and cfg.ddp_backend == "fully_sharded":
        from lmkit.training.distributed.sharded import FullySharded  # importing FSDP takes a second

        return FullySharded(objective, device, group)
    if group.size > 1 and training:
        return DataParallel(objective, device, group, cfg.bucket_cap_mb)
    return Replica(objective, device, group)
