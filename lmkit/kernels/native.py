"""Calls the compiled CPU kernels, and decides which tensors they can take."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch  # first, so that the kernels share torch's OpenMP threads instead of loading their own

from lmkit.errors import UserError
from lmkit.kernels._native import Native, instruction_sets

_TYPES = {torch.float32: np.dtype(np.float32).str, torch.int64: np.dtype(np.int64).str}
_NOWHERE = np.zeros(1)
_kernels: Native | None = None


def choices() -> list[str]:
    """Return the kernel builds that this CPU can run, fastest first, and "plain", which uses only torch."""
    return [*instruction_sets(), "plain"]


def _select(name: str) -> None:
    global _kernels
    if name not in choices():
        raise UserError(f"LMKIT_KERNELS is {name!r}, but this CPU can run: {', '.join(choices())}.")
    _kernels = None if name == "plain" else Native(name)


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Within the block, use the kernel build `name`, one of `choices()`, for forward and backward passes."""
    global _kernels
    before = _kernels
    _select(name)
    try:
        yield
    finally:
        _kernels = before


def applies(tensor: torch.Tensor) -> bool:
    """Return whether the compiled kernels take this tensor: float32, on the CPU, outside autocast and compilation."""
    usable = not torch.compiler.is_compiling() and is_on() and tensor.is_cpu and tensor.dtype == torch.float32
    return usable and not torch.is_autocast_enabled("cpu")


def is_on() -> bool:
    """Return whether lmkit's compiled CPU kernels are in use, as opposed to their plain PyTorch versions."""
    return _kernels is not None


def call(kernel: str, *arguments: Any) -> None:
    """Run the compiled CPU kernel of this name, with as many threads as torch uses.

    Output tensors must be contiguous. Input tensors are copied if they are not.
    """
    arrays = [np.asarray(_Memory(x)) if isinstance(x, torch.Tensor) else x for x in arguments]
    is_watched = torch.autograd._profiler_enabled()
    with torch.profiler.record_function(f"lmkit::{kernel}") if is_watched else contextlib.nullcontext():
        getattr(_kernels, kernel)(*arrays, torch.get_num_threads())


class _Memory:
    """A view of a tensor's memory for NumPy.

    `Tensor.numpy()` would forbid resizing the storage for good, and FSDP frees a parameter by resizing its storage.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor = tensor.cpu().contiguous()
        address = tensor.data_ptr() if tensor.numel() else _NOWHERE.ctypes.data
        layout = {"shape": tuple(tensor.shape), "typestr": _TYPES[tensor.dtype], "data": (address, False)}
        self.__array_interface__ = {"version": 3, **layout}


_select(os.environ.get("LMKIT_KERNELS") or choices()[0])
