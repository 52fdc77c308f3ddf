"""The device that a worker computes on: the first CUDA GPU, or else the CPU as a stand-in for one."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks.gpu.parts import Finding, SkippedError
from lmkit.config.schema import CommonConfig
from lmkit.distributed.device import Device
from lmkit.kernels import use_compiler

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DEVICE_FLAG = "" if HAS_GPU else "--cpu"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISION_FLAGS = {"bf16": "--bf16", "fp16": "--fp16", "fp32": "--no-bf16"}
# On a CPU, inductor would spend minutes in the C++ compiler. `eager` traces the same graphs, and runs them as they are.
COMPILER = "inductor" if HAS_GPU else "eager"


def has_bfloat16() -> bool:
    """Return whether the device can compute in bfloat16."""
    return not HAS_GPU or torch.cuda.is_bf16_supported(including_emulation=False)


def require_precision(precision: str) -> None:
    """Skip the running part if the device cannot compute in this precision."""
    if precision == "bf16" and not has_bfloat16():
        raise SkippedError("This GPU has no bfloat16.")


def describe() -> Finding:
    """Return a finding that names the devices and the library versions. Its value is the GPU's name, or None."""
    facts = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("triton", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts.append(f"{package} {importlib.metadata.version(package)}")
    if not HAS_GPU:
        return Finding(", ".join([f"no CUDA GPU, an {platform.machine()} CPU", *facts]))
    gpu = torch.cuda.get_device_properties(0)
    devices = f"{torch.cuda.device_count()} x {gpu.name} with {gpu.total_memory / 2**30:.0f} GiB"
    return Finding(", ".join([devices, *facts, f"CUDA {torch.version.cuda}"]), gpu.name)


@contextlib.contextmanager
def gpu_flags_apply() -> Iterator[None]:
    """Within the block, lmkit's commands honour --bf16, --fp16 and --compile even on a CPU."""
    if HAS_GPU:
        yield
        return

    def at(place: torch.device, cfg: CommonConfig) -> Device:
        if cfg.fp16:
            return Device(place, torch.float16)
        return Device(place, torch.bfloat16 if cfg.bf16 else torch.float32)

    with (
        mock.patch.object(Device, "at", staticmethod(at)),
        mock.patch.object(Device, "compiler", lambda self, is_wanted: use_compiler(COMPILER if is_wanted else None)),
    ):
        yield


def forget_compiled_graphs() -> None:
    """Reset `torch.compile`, which stops compiling a function after 8 times. Its cache on disk stays."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def compiled_graphs() -> int:
    """Return the number of graphs that were compiled since `forget_compiled_graphs`."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
