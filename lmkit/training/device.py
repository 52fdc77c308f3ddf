"""Where and in which precision a run computes. All code that knows of devices stands here."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from lmkit.config.schema import CommonConfig
from lmkit.errors import UserError
from lmkit.messages import notice

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype = torch.float32  # of the forward pass; the weights are always float32

    @classmethod
    def choose(cls, cfg: CommonConfig) -> Self:
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise UserError("lmkit runs in one process, and WORLD_SIZE asks for several. Start it directly.")
        if cfg.cpu or not torch.cuda.is_available():
            if cfg.fp16 or cfg.bf16:
                notice(f"{'--fp16' if cfg.fp16 else '--bf16'} needs a GPU, so this run computes in fp32.")
            _keep_freed_memory()
            return cls(torch.device("cpu"))
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if cfg.bf16 and not has_bf16:
            raise UserError("This GPU cannot compute in bfloat16. Use --fp16.")
        wide = torch.bfloat16 if has_bf16 and cfg.bf16 is not False else torch.float32
        return cls(torch.device("cuda"), torch.float16 if cfg.fp16 else wide)

    def __str__(self) -> str:
        on_cpu = self.place.type == "cpu"
        name = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name(self.place)
        return f"{name} in {str(self.dtype).removeprefix('torch.')}"

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.place.type, self.dtype)

    def seed(self, key: int) -> None:
        """Seed the generators that this device draws from; `torch.manual_seed` visits every backend."""
        torch.default_generator.manual_seed(key)
        if self.place.type == "cuda":
            torch.cuda.manual_seed(key)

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


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every update would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
