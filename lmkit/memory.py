"""Settings of glibc's allocator and of Python's garbage collector that make training faster."""

import ctypes
import functools
import gc
import platform
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# glibc cannot report its settings. It raises both thresholds as large blocks are freed, up to these values.
_GLIBC_DEFAULTS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 1 << 16}
_RARELY, _AS_USUAL = 500_000, gc.get_threshold()[0]  # new objects between garbage collections

_changed: dict[int, int] = {}  # the allocator settings that lmkit has made


def keep_freed_memory() -> None:
    """Make the allocator keep freed blocks, so that each update reuses them without page faults."""
    restore_allocator(_changed | {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 1 << 30})


def return_large_blocks() -> None:
    """Make glibc's malloc return freed blocks of 1 MiB or more to the operating system at once.

    Otherwise the weights that FSDP2 gathers and frees would leave holes in the heap as large as a model.
    """
    restore_allocator(_changed | {_M_MMAP_MAX: 1 << 16, _M_MMAP_THRESHOLD: 1 << 20})


def allocator_settings() -> dict[int, int]:
    """Return the glibc `mallopt` settings that lmkit has changed so far, for `restore_allocator`."""
    return dict(_changed)


def restore_allocator(settings: dict[int, int]) -> None:
    """Apply these glibc `mallopt` settings, and reset any others that lmkit has changed to their defaults."""
    if settings == _changed:
        return
    if glibc := _glibc():
        # Any call stops glibc from raising its thresholds, so going back to its defaults sets all three.
        for parameter in (settings | _changed) if settings else _GLIBC_DEFAULTS:
            glibc.mallopt(parameter, settings.get(parameter, _GLIBC_DEFAULTS[parameter]))
    _changed.clear()
    _changed.update(settings)


def release_free_memory() -> None:
    """Collect garbage, and hand the heap's free memory back to the system."""
    gc.collect()
    if glibc := _glibc():
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def collect_rarely() -> None:
    """Make garbage collections rare. They take a third of the time of importing torch, and free nothing there."""
    gc.set_threshold(_RARELY)


def collect_as_usual() -> None:
    """Restore the usual frequency of garbage collection after `collect_rarely`, as cycles may hold large tensors.

    Objects that exist by now are exempted from collection, with `gc.freeze`.
    """
    if gc.get_threshold()[0] == _RARELY:
        gc.freeze()
        gc.set_threshold(_AS_USUAL)
