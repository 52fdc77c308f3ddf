"""Passes the output of child processes on to `sys.stdout` and `sys.stderr` where these are replaced, as in Jupyter."""

import codecs
import contextlib
import os
import sys
from typing import Self, TextIO

from lmkit.messages import results_stream


class _Pipe:
    def __init__(self, destination: TextIO) -> None:
        self._destination = destination
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)

    def forward(self) -> None:
        with contextlib.suppress(BlockingIOError):  # the pipe is empty
            while data := os.read(self._read_end, 1 << 16):
                self._destination.write(self._decoder.decode(data))
                self._destination.flush()

    def close(self) -> None:
        try:
            self.forward()
        finally:
            os.close(self._read_end)
            os.close(self.write_end)


class OutputRelay:
    """Passes the output of child processes on to this process's streams when those are redirected, as in a notebook.

    In a `with` block, give `stdout` and `stderr` to `subprocess.Popen`, and call `forward` while the children run. Each
    is None where the child can simply inherit this process's stream, and so also its terminal.
    """

    def __enter__(self) -> Self:
        self._pipes: list[_Pipe] = []
        self.stdout = None if results_stream() is sys.__stdout__ else self._pipe_to(results_stream())
        self.stderr = None if sys.stderr is sys.__stderr__ else self._pipe_to(sys.stderr)
        return self

    def __exit__(self, *error: object) -> None:
        for pipe in self._pipes:
            pipe.close()

    def forward(self) -> None:
        """Pass on what the children have written so far."""
        for pipe in self._pipes:
            pipe.forward()

    def _pipe_to(self, stream: TextIO) -> int:
        self._pipes.append(_Pipe(stream))
        return self._pipes[-1].write_end
