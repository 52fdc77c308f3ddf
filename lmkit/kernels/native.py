"""The way to the compiled CPU kernels, and the choice of when to take it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch  # first, so that the kernels share torch's OpenMP threads instead of loading their own

from lmkit.errors import UserError
from lmkit.kernels._native import Native, instruction_sets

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
    usable = _kernels is not None and tensor.is_cpu and tensor.dtype == torch.float32
    return usable and not torch.is_autocast_enabled("cpu")


def call(kernel: str, *arguments: Any) -> None:
    """Run a kernel on torch's threads. Tensors that it writes must be contiguous; others are made so."""
    arrays = [x.detach().contiguous().numpy() if isinstance(x, torch.Tensor) else x for x in arguments]
    getattr(_kernels, kernel)(*arrays, torch.get_num_threads())


_select(os.environ.get("LMKIT_KERNELS") or choices()[0])
