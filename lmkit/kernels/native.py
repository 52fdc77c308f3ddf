"""Calls the compiled CPU kernels, and decides which tensors they can take."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch  # first, so that the kernels share torch's OpenMP threads instead of loading their own

from lmkit.errors import UserError
from lmkit.kernels._native import Native, instruction_sets
from lmkit.kernels.idle_threads import IdleThreads

_kernels: Native | None = None
_idle_threads = IdleThreads()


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
    threads = torch.get_num_threads()
    if threads > 1:
        _idle_threads.adapt()
    contiguous = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in arguments]
    if torch.autograd._profiler_enabled():
        with torch.profiler.record_function(f"lmkit::{kernel}"):
            getattr(_kernels, kernel)(*contiguous, threads)
    else:
        getattr(_kernels, kernel)(*contiguous, threads)


class Kernel(torch.autograd.Function):
    """An autograd function whose passes are compiled CPU kernels. Call it with `run`."""

    @classmethod
    def run(cls, *arguments: Any) -> torch.Tensor:
        """Return `apply(*arguments)`. Without gradients it skips autograd, which takes longer than a small kernel."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(_NoContext(), *arguments)


class _NoContext:
    """Stands in for autograd's context when no backward pass will follow."""

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        pass


_select(os.environ.get("LMKIT_KERNELS") or choices()[0])
