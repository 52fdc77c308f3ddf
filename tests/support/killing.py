"""Commands that kill themselves at their n-th file operation, which is the same moment on a machine of any speed."""

import os
import signal
import sys
from pathlib import Path

from support import forked

_CHANGES = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}  # Python's audit events
_WRITES = {"write", "writelines", "write_record"}  # built-in functions; the last stores a tensor of a checkpoint


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _changes_a_file(event, arguments):
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    return (event in _CHANGES or opens_for_writing) and "__pycache__" not in str(arguments[0])


def _run(argv, folder, env, kill_at, writes):
    count = 0

    def count_writes(frame, event, function):
        nonlocal writes
        if event == "c_call" and function.__name__ in _WRITES:
            writes -= 1
            if writes == 0:
                _die()

    def count_operations(event, arguments):
        nonlocal count
        if _changes_a_file(event, arguments):
            count += 1
            if count == kill_at:
                _die()
            if count + 1 == kill_at and writes:
                sys.setprofile(count_writes)

    sys.addaudithook(count_operations)
    try:
        forked._run(argv, folder, env)
    finally:
        total = count  # writing it down is an operation too
        Path(folder, f"operations{env['RANK']}").write_text(str(total))


def fork(argv, kill_at=None, writes=0, **env):
    """Start a command that is killed just before it creates, renames or removes a file for time number `kill_at`.

    With `writes`, it is killed earlier if it writes so many times after the operation before that one.
    """
    process = forked._SERVER.Process(target=_run, args=(argv, Path.cwd(), env, kill_at, writes))
    process.start()
    return process


def operations(rank):
    """How many file operations this rank made in the last command that ended by itself."""
    return int(Path(f"operations{rank}").read_text())
