"""The way to the compiled CPU kernels, and the choice of when to take it."""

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
    """The builds that this CPU can run, the fastest first, and `plain` for torch's operations alone."""
    return [*instruction_sets(), "plain"]


def _select(name: str) -> None:
    global _kernels
    if name not in choices():
        raise UserError(f"LMKIT_KERNELS is {name!r}, but this CPU can run: {', '.join(choices())}.")
    _kernels = None if name == "plain" else Native(name)


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Run a block, backward passes included, with one of `choices()`."""
    global _kernels
    before = _kernels
    _select(name)
    try:
        yield
    finally:
        _kernels = before


def applies(tensor: torch.Tensor) -> bool:
    usable = not torch.compiler.is_compiling() and is_on() and tensor.is_cpu and tensor.dtype == torch.float32
    return usable and not torch.is_autocast_enabled("cpu")


def is_on() -> bool:
    return _kernels is not None


def call(kernel: str, *arguments: Any) -> None:
    """Run a kernel on torch's threads. Tensors that it writes must be contiguous; others are made so."""
    arrays = [np.asarray(_Memory(x)) if isinstance(x, torch.Tensor) else x for x in arguments]
    is_watched = torch.autograd._profiler_enabled()
    with torch.profiler.record_function(f"lmkit::{kernel}") if is_watched else contextlib.nullcontext():
        getattr(_kernels, kernel)(*arrays, torch.get_num_threads())


class _Memory:
    """A tensor's, for NumPy. `numpy()` would pin its storage for good, and FSDP must be able to free a parameter's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor = tensor.cpu().contiguous()
        address = tensor.data_ptr() if tensor.numel() else _NOWHERE.ctypes.data
        layout = {"shape": tuple(tensor.shape), "typestr": _TYPES[tensor.dtype], "data": (address, False)}
        self.__array_interface__ = {"version": 3, **layout}


_select(os.environ.get("LMKIT_KERNELS") or choices()[0])
