"""The device and the precision in which a run computes. All code that depends on the kind of device is here."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from lmkit.config.schema import CommonConfig
from lmkit.distributed.job import find_job
from lmkit.errors import UserError
from lmkit.kernels import native, use_compiler
from lmkit.kernels.transfer import pinned, to_device
from lmkit.memory import keep_freed_memory
from lmkit.messages import notice

# Peak dense TFLOP/s in half precision by GPU name, from the makers' data sheets. The first match counts.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "L4": 121, "A10": 125, "T4": 65, "MI300X": 1307,
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    """A torch device (`place`), and the precision (`dtype`) in which a run computes on it."""

    place: torch.device
    dtype: torch.dtype = torch.float32  # of the forward pass; the weights are always float32

    @classmethod
    def choose(cls, cfg: CommonConfig) -> Self:
        """Return this rank's device, in the precision that the options ask for."""
        place = default_device(cfg.cpu)
        if place.type == "cpu":
            if cfg.fp16 or cfg.bf16:
                notice(f"{'--fp16' if cfg.fp16 else '--bf16'} needs a GPU, so this run computes in fp32.")
            keep_freed_memory()
        return cls.at(place, cfg)

    @classmethod
    def at(cls, place: torch.device, cfg: CommonConfig) -> Self:
        """Return the torch device `place` with the precision that the options ask for, which on a CPU is fp32."""
        if place.type == "cpu" or not torch.amp.is_autocast_available(place.type):
            return cls(place)
        if cfg.fp16:
            return cls(place, torch.float16)
        has_bf16 = place.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        if cfg.bf16 and not has_bf16:
            raise UserError("This GPU cannot compute in bfloat16. Use --fp16.")
        return cls(place, torch.bfloat16 if has_bf16 and cfg.bf16 is not False else torch.float32)

    def __str__(self) -> str:
        if self.place.type == "cpu":
            threads = torch.get_num_threads()
            name = "1 CPU thread" if threads == 1 else f"{threads} CPU threads"
        else:
            name = getattr(torch.get_device_module(self.place), "get_device_name", str)(self.place)
        return f"{name} in {str(self.dtype).removeprefix('torch.')}"

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Return the autocast context for forward passes, which does nothing in fp32."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.place.type, self.dtype)

    @property
    def uses_tf32(self) -> bool:
        """Whether the matrix products of updates use TF32, which is so for fp32 on a GPU from Ampere on.

        Under autocast, the products that remain in fp32 were kept there on purpose, so they stay exact.
        """
        if self.place.type != "cuda" or self.dtype != torch.float32:
            return False
        return torch.cuda.is_tf32_supported()

    @contextlib.contextmanager
    def training_products(self) -> Iterator[None]:
        """Run a block with TF32 turned on, if this device `uses_tf32`."""
        if not self.uses_tf32:
            yield
            return
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    @property
    def runs_ahead(self) -> bool:
        """Whether the device is asynchronous (CUDA), so an optimizer step can be queued before the loss is read."""
        return self.place.type == "cuda"

    def start_reading(self, values: Any) -> Callable[[], Any]:
        """Queue copies to the host of the scalar tensors in nested dicts and lists.

        The returned function gives the same structure with floats. It waits for the copies, not for later work.
        """
        if not self.runs_ahead:
            return lambda: _with_tensors(values, float)
        copies = _with_tensors(values, lambda tensor: tensor.to("cpu", non_blocking=True))
        wait = self._mark()

        def read() -> Any:
            wait()
            return _with_tensors(copies, float)

        return read

    def _mark(self) -> Callable[[], None]:
        """Return a function that waits until the device has done the work that is queued now."""
        return torch.accelerator.current_stream(self.place).record_event().synchronize

    def seed(self, key: int) -> None:
        """Seed the CPU's generator and this device's. `torch.manual_seed` is slower, as it seeds every backend."""
        torch.default_generator.manual_seed(key)
        if self.place.type != "cpu":
            torch.get_device_module(self.place).manual_seed(key)

    def put(self, value: Any) -> Any:
        """Return a batch with its NumPy arrays and tensors as tensors on this device."""
        return _with_tensors(value, lambda tensor: to_device(tensor, self.place))

    def stage(self, value: Any) -> Any:
        """Return a batch in pinned memory, from which `put` copies without waiting. The loader's thread calls it."""
        return value if self.place.type == "cpu" else _with_tensors(value, lambda tensor: pinned(tensor, self.place))

    def compiler(self, is_wanted: bool) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which training uses `torch.compile`, if `is_wanted` and it helps on this device."""
        if is_wanted and self.place.type == "cpu" and native.is_on():
            notice("--compile changes nothing on a CPU, where lmkit has its own kernels.")
            is_wanted = False
        return use_compiler("inductor" if is_wanted else None)

    @property
    def peak_flops(self) -> float | None:
        """Peak half-precision FLOP/s of this device, or None in fp32 or if lmkit does not know the GPU model."""
        return None if self.dtype == torch.float32 else peak_flops_of(str(self))


def peak_flops_of(name: str) -> float | None:
    """Return the peak half-precision FLOP/s of the GPU with this name, or None if lmkit does not know the model."""
    for model, teraflops in _PEAK_TERAFLOPS.items():
        if re.search(rf"\b{model}\b", name):
            return teraflops * 1e12
    return None


def _with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Apply `change` to each tensor in nested dicts and lists. Numeric NumPy arrays become tensors first."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        dtype = np.float32 if value.dtype == float else value.dtype
        value = torch.from_numpy(np.require(value, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _with_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_tensors(item, change) for item in value]
    return value


HOST = Device(torch.device("cpu"))


def accelerators() -> int:
    """Return the number of GPUs, or other accelerators, that this process can see."""
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def default_device(cpu: bool = False) -> torch.device:
    """Return the `torch.device` on which this process should compute: its rank's GPU, or else the CPU.

    Args:
        cpu: Return the CPU even if there is a GPU.
    """
    accelerator = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    job = find_job()
    index = 0  # also under SLURM, if it shows each rank only its own device
    if job and (accelerators() > 1 or job.address.startswith(("file", "env"))):
        index = job.local_rank
    if index >= accelerators():
        raise UserError(
            f"This machine has {accelerators()} {accelerator.type} devices, and more ranks. Start fewer, or add --cpu."
        )
    if accelerators() > 1:
        torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error means that a device or the host has run out of memory."""
    is_named = any(phrase in str(error) for phrase in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_named
