"""A worker process. It runs one part after another, so that they share the cost of importing torch."""

import contextlib
import faulthandler
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import SkippedError, Status
from lmkit.memory import collect_as_usual, collect_rarely

LOG = "output.log"  # in a part's folder
SHOW_STACKS = signal.SIGQUIT


def _run(function: str, arguments: tuple[Any, ...]) -> tuple[Status, str, Any]:
    try:
        call = pkgutil.resolve_name(function)
        collect_as_usual()
        text, value = call(*arguments)
    except SkippedError as reason:
        return "skipped", str(reason), None
    except Exception as error:
        traceback.print_exc()
        lines = str(error).strip().splitlines() or [""]
        message = next((line for line in lines if line.startswith("error: ")), lines[0])
        return "failed", f"{type(error).__name__}: {message}", None
    return "passed", text, value


def serve(connection: Connection) -> None:
    """Run each part that arrives on the connection and send back its result, until the connection closes."""
    collect_rarely()
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments, folder = connection.recv()
            os.chdir(folder)
            with Path(LOG).open("a") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            connection.send(_run(function, arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
