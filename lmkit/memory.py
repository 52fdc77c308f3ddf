"""The settings of the C allocator and of Python's collector, for the processes of commands."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_RARELY, _AS_USUAL = 500_000, gc.get_threshold()[0]  # new objects between collections


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every update would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_large_blocks() -> None:
    """Undo `keep_freed_memory`. FSDP2's gathered weights would leave holes in the heap that add up to whole models."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 1 << 16)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def collect_rarely() -> None:
    """Importing torch makes a million objects that all stay, and looking through them takes a third of its time."""
    gc.set_threshold(_RARELY)


def collect_as_usual() -> None:
    """Before the passes of a model, whose cycles may hold large tensors. What exists by now is left alone."""
    if gc.get_threshold()[0] == _RARELY:
        gc.freeze()
        gc.set_threshold(_AS_USUAL)
