"""The implementation of `--compile`, which compiles only functions of plain tensor code, for any number of rows.

The layout of a batch is NumPy code and differs every time. Left outside, it causes no graph break or recompilation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_backend: Any = None


@contextlib.contextmanager
def use_compiler(backend: Any = "inductor") -> Iterator[None]:
    """Within the block, compile `fusable` functions with this backend of `torch.compile`. None turns that off."""
    global _backend
    before, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = before


def is_compiler_on() -> bool:
    """Return whether `fusable` functions are compiled at present."""
    return _backend is not None


def fusable(function: Function) -> Function:
    """Decorate a function to run through `torch.compile` under `--compile`.

    Dim 0 of each tensor argument must be the number of tokens, which is compiled as a dynamic size.
    """
    compiled = functools.cache(lambda backend: torch.compile(function, backend=backend))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _backend is None:
            return function(*arguments)
        for rows in (each for each in arguments if isinstance(each, torch.Tensor)):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        return compiled(_backend)(*arguments)

    return cast(Function, call)
