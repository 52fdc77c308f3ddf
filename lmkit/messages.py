"""Output for the person who runs lmkit: notices through the `lmkit` logger, and results on standard output."""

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
    """Print a message for the user on standard error. In a distributed run, only rank 0 prints it.

    It goes through the `lmkit` logger, at the level INFO.
    """
    _LOGGER.info("%s", message)


def warn(message: str) -> None:
    """Print a warning for the user on standard error. In a distributed run, only rank 0 prints it.

    It goes through the `lmkit` logger, at the level WARNING.
    """
    _LOGGER.warning("%s", message)


def silence() -> None:
    """Turn off notices and warnings in this process. Every rank but the first does so."""
    _LOGGER.disabled = True


def is_silent() -> bool:
    """Return whether notices and warnings are turned off."""
    return _LOGGER.disabled


@contextlib.contextmanager
def unless_repeated(repeated: bool) -> Iterator[None]:
    """If `repeated`, turn off notices and warnings during the block, because they have been shown before."""
    before = _LOGGER.disabled
    _LOGGER.disabled = before or repeated
    try:
        yield
    finally:
        _LOGGER.disabled = before


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a user's data cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def excerpt(text: str, limit: int = 60) -> str:
    """Return the text in quotes and cut to `limit` characters, for use in a message."""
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
    """Print notices on standard error for the rest of this process, as the commands do."""
    if not any(isinstance(handler, _StandardError) for handler in _LOGGER.handlers):
        _LOGGER.addHandler(_StandardError())
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    """Print lmkit's messages on standard error during the block, unless the program's logging handlers get them."""
    level, propagate, disabled = _LOGGER.level, _LOGGER.propagate, _LOGGER.disabled
    is_configured = _LOGGER.handlers or (_LOGGER.hasHandlers() and _LOGGER.isEnabledFor(logging.INFO))
    handler = _StandardError()
    if not is_configured:
        _LOGGER.addHandler(handler)
        _LOGGER.setLevel(level or logging.INFO)
        _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        _LOGGER.propagate, _LOGGER.disabled = propagate, disabled


@contextlib.contextmanager
def reserved_output() -> Iterator[None]:
    """Send `print` to standard error during the block, so that a plugin cannot break the JSON that `emit` writes."""
    _results.append(results_stream())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _results.pop()


def results_stream() -> TextIO:
    """Return the real standard output, also within `reserved_output`."""
    return _results[-1] if _results else sys.stdout


def emit(text: str, end: str = "\n") -> None:
    """Print a result on standard output. Raises `BrokenPipeError` if its reader has left."""
    try:
        print(text, end=end, file=results_stream(), flush=True)
    except OSError as error:
        discard_output(results_stream())
        error.filename = STANDARD_OUTPUT
        raise
