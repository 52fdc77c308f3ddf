"""Refusing a model that memory cannot hold. Linux would grant the memory, and kill the process when it is used."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from lmkit.errors import UserError
from lmkit.modules.deferred import is_deferring

_HINT = "Make the model smaller: lower its width, its layers or its positions."


def free_memory() -> int:
    """Return the bytes of host memory that this process can still use, swap included."""
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    kibibytes = re.findall(r"^(?:MemAvailable|SwapFree): +(\d+)", meminfo.read_text(), re.MULTILINE)
    return min([1024 * sum(map(int, kibibytes)), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's container or SLURM job, under either version of cgroups."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                file = Path(
                    "/sys/fs/cgroup", controller, folder, "memory.limit_in_bytes" if controller else "memory.max"
                )
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)


def require_memory(needed: int, purpose: str, free: int | None = None) -> None:
    """Raise a UserError unless `needed` more bytes fit into memory. `purpose` is the subject of the message."""
    if is_deferring():  # the weights will be sharded, or only counted
        return
    free = free_memory() if free is None else free
    if needed > free:
        raise UserError(f"{purpose} need at least {_size(needed)} of memory, and {_size(free)} is free. {_HINT}")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"


@contextlib.contextmanager
def limited_parameters() -> Iterator[None]:
    """Within the block, raise a UserError as soon as the new parameters of any modules outgrow the free memory."""
    free, seen, total = free_memory(), set(), 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if is_deferring() or nn.parameter.is_lazy(parameter):
            return
        if parameter.is_cpu and parameter.data_ptr() not in seen:
            seen.add(parameter.data_ptr())
            total += parameter.numel() * parameter.element_size()
            require_memory(total, "The model's weights", free)

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, MemoryError) or re.search("can't allocate memory|calculation overflowed", str(error)):
                raise UserError(f"The model's weights do not fit into memory. {_HINT}") from None
            raise
