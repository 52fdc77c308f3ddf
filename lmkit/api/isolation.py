"""Keeps a call such as `lmkit.train(...)` from changing the process that makes it."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from lmkit.api.request import Outcome
from lmkit.distributed.stop_request import recording_signals
from lmkit.errors import RunError, UserError, describe_file_error
from lmkit.memory import allocator_settings, release_free_memory, restore_allocator
from lmkit.messages import showing_notices
from lmkit.ownership import tracking_inputs

_TORCH_VARIABLES = ("TORCHINDUCTOR_", "TRITON_", "KINETO_")  # torch sets some on first use, and lmkit's profiler one

# torch's random generators and Python's logging belong to the whole process, so calls from several threads take turns.
_one_call_at_a_time = threading.RLock()


def call_isolated(work: Callable[[], Outcome], uses_torch: bool = True) -> Any:
    """Run `work` for a call such as `lmkit.train(...)`, restore the process's global state, and return its `value`.

    lmkit's messages are printed meanwhile. A stop signal, such as Ctrl-C, reaches the calling program only at the end,
    after the run has saved.
    """
    with _one_call_at_a_time, recording_signals() as received, contextlib.ExitStack() as stack:
        stack.enter_context(showing_notices())
        stack.enter_context(tracking_inputs())
        stack.enter_context(_restoring_environment())
        if uses_torch:
            stack.callback(release_free_memory)
            stack.callback(restore_allocator, allocator_settings())
            stack.enter_context(_restoring_torch())
        try:
            outcome = work()
        except (UserError, RunError, KeyboardInterrupt) as error:
            # A notebook keeps the last traceback, whose variables would keep the model in memory and its data open.
            traceback.clear_frames(error.__traceback__)
            raise
        except OSError as error:
            if error.filename is None or isinstance(error, BrokenPipeError):
                raise
            raise UserError(describe_file_error(error)) from error
    if received:
        _pass_on(received[0])
    elif outcome.status > 128:  # the signal went to another rank
        _pass_on(signal.Signals(outcome.status - 128))
    if outcome.value is None:
        raise RunError("A signal has stopped the ranks before they had a result.")
    return outcome.value


def _pass_on(number: signal.Signals) -> None:
    """Do what the signal would have done to the program if lmkit had not held it back."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if number == signal.SIGPIPE:
        raise BrokenPipeError("The reader of standard output has left.")
    handler = signal.getsignal(number)
    if not callable(handler):
        raise SystemExit(128 + number)
    handler(number, None)


@contextlib.contextmanager
def _restoring_environment() -> Iterator[None]:
    """On leaving the block, delete the environment variables that torch has added inside it.

    Those that a plugin sets are left, since it is imported only once.
    """
    before = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            if name.startswith(_TORCH_VARIABLES):
                del os.environ[name]


@contextlib.contextmanager
def _restoring_torch() -> Iterator[None]:
    """Run the block with gradients on and float32 as default. Then restore both, the RNG state and the current GPU."""
    import torch

    with contextlib.ExitStack() as stack:
        # Reading a GPU's state would create a context on it, so that is done only if the program already uses one.
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        if gpus:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield
