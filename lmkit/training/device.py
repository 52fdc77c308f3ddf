"""Where and in which precision a run computes. All code that knows of devices stands here."""

import contextlib
import ctypes
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from lmkit.config.schema import CommonConfig
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.training.distributed.job import find_job

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype = torch.float32  # of the forward pass; the weights are always float32

    @classmethod
    def choose(cls, cfg: CommonConfig) -> Self:
        place = default_device(cfg.cpu)
        if place.type == "cpu":
            if cfg.fp16 or cfg.bf16:
                notice(f"{'--fp16' if cfg.fp16 else '--bf16'} needs a GPU, so this run computes in fp32.")
            _keep_freed_memory()
            return cls(place)
        has_bf16 = place.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        if cfg.bf16 and not has_bf16:
            raise UserError("This GPU cannot compute in bfloat16. Use --fp16.")
        wide = torch.bfloat16 if has_bf16 and cfg.bf16 is not False else torch.float32
        return cls(place, torch.float16 if cfg.fp16 else wide)

    def __str__(self) -> str:
        name = f"{torch.get_num_threads()} CPU threads"
        if self.place.type != "cpu":
            name = getattr(torch.get_device_module(self.place), "get_device_name", str)(self.place)
        return f"{name} in {str(self.dtype).removeprefix('torch.')}"

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.place.type, self.dtype)

    def seed(self, key: int) -> None:
        """Seed the generators that this device draws from; `torch.manual_seed` visits every backend."""
        torch.default_generator.manual_seed(key)
        if self.place.type != "cpu":
            torch.get_device_module(self.place).manual_seed(key)

    def put(self, value: Any) -> Any:
        """A batch with its arrays as tensors on this device."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.require(value, np.float32 if value.dtype == float else value.dtype, ["C", "W"]))
        if isinstance(value, torch.Tensor):
            return value.to(self.place, non_blocking=True)
        if isinstance(value, Mapping):
            return {key: self.put(item) for key, item in value.items()}
        return [self.put(item) for item in value] if isinstance(value, list) else value


HOST = Device(torch.device("cpu"))


def accelerators() -> int:
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def default_device(cpu: bool = False) -> torch.device:
    """This rank's accelerator, or else the CPU."""
    kind = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    job = find_job()
    # SLURM may show each rank only its own device.
    index = job.local_rank if job and (accelerators() > 1 or job.address.startswith(("file", "env"))) else 0
    if index >= accelerators():
        raise UserError(
            f"This machine has {accelerators()} {kind.type} devices, and more ranks. Start fewer, or add --cpu."
        )
    if accelerators() > 1:
        torch.accelerator.set_device_index(index)
    return torch.device(kind.type, index)


def is_out_of_memory(error: BaseException) -> bool:
    is_named = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_named


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every update would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
