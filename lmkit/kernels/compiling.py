"""`--compile`. Only stretches of plain tensor code are compiled, and for any number of rows.

So the layout of a batch, which is NumPy and differs every time, can neither break a graph nor cause a new one.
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
    """Run a block, backward passes included, with a backend of `torch.compile`, or with None."""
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
    """Marks a function whose tensor arguments have a row for each token."""
    compiled = functools.cache(lambda backend: torch.compile(function, backend=backend))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _backend is None:
            return function(*arguments)
        for rows in (each for each in arguments if isinstance(each, torch.Tensor)):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        return compiled(_backend)(*arguments)

    return cast(Function, call)
