"""Notices for the person who runs lmkit. They go to the `lmkit` logger, which commands print on stderr."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

STANDARD_OUTPUT = "standard output"  # the `filename` of an OSError from `emit`
_LOGGER = logging.getLogger("lmkit")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_results: list[TextIO] = []  # the real standard output, while it is reserved


def notice(message: str) -> None:
    """Tell the user something, on standard error."""
    _LOGGER.info("%s", message)


def warn(message: str) -> None:
    """Tell the user of what may be a mistake, on standard error."""
    _LOGGER.warning("%s", message)


def silence() -> None:
    """For a process that would only repeat what another says."""
    _LOGGER.disabled = True


def is_silent() -> bool:
    return _LOGGER.disabled


@contextlib.contextmanager
def unless_repeated(repeated: bool) -> Iterator[None]:
    """Silence a block that has been run, and has said its piece, before."""
    before, _LOGGER.disabled = _LOGGER.disabled, _LOGGER.disabled or repeated
    try:
        yield
    finally:
        _LOGGER.disabled = before


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def excerpt(text: str, limit: int = 60) -> str:
    """A user's text, quoted and cut to a length that fits in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def print_error(line: str) -> None:
    """Print a line on standard error. If that is closed or its disk is full, the work goes on without messages."""
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        discard_output(sys.stderr)


def discard_output(stream: TextIO) -> None:
    """Send a stream that has failed to /dev/null, so that it does not fail again, as it would when Python exits."""
    with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _StandardError(logging.Handler):
    # Looks up sys.stderr at each message, because a live progress display swaps it.
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "WARNING: " if record.levelno >= logging.WARNING else ""
        print_error(prefix + printable(record.getMessage()))


def print_notices() -> None:
    """Send notices to standard error. Commands call this; a program may configure `logging` instead."""
    if not any(isinstance(handler, _StandardError) for handler in _LOGGER.handlers):
        _LOGGER.addHandler(_StandardError())
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False


@contextlib.contextmanager
def reserved_output() -> Iterator[None]:
    """Within the block only `emit` reaches standard output, so that a plugin's `print` cannot break JSON."""
    _results.append(results_stream())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _results.pop()


def results_stream() -> TextIO:
    return _results[-1] if _results else sys.stdout


def emit(text: str, end: str = "\n") -> None:
    """Print a result. Raises `BrokenPipeError` if its reader has left, and another `OSError` on a full disk."""
    try:
        print(text, end=end, file=results_stream(), flush=True)
    except OSError as error:
        discard_output(results_stream())
        error.filename = STANDARD_OUTPUT
        raise
