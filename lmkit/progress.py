"""Progress bars: live in a terminal or a Jupyter notebook, and an occasional line in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lmkit.messages import is_silent, notice, printable

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_REDRAWS = 0.5  # in a notebook, where each is a message to the browser
_BAR_WIDTH = 24  # characters


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar during a `with` block, and yield a function to call with each amount of work done.

    In a terminal or a Jupyter notebook the bar is live. Elsewhere, a line is printed every 30 seconds.

    Args:
        title: The text beside the bar.
        total: The amount of work at which the bar is full, in any unit.
    """
    if is_silent():
        yield lambda amount: None
        return
    if in_notebook():
        bar = _notebook_bar
    elif sys.stderr.isatty():
        bar = _terminal_bar
    else:
        bar = _logged_bar
    with bar(title, total) as advance:
        yield advance


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """A bar in a notebook cell's output that is redrawn in place. It is plain text, so it needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None  # IPython's handle, once the bar is drawn
        self._drawn_at = 0.0
        self._undrawn: str | None = None

    def show(self, fraction: float | None, text: str) -> None:
        """Set how full the bar is, from 0 to 1 or None if that is unknown, and the text after it."""
        if fraction is not None:
            filled = round(_BAR_WIDTH * min(fraction, 1.0))
            text = f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {text}"
        self._undrawn = text
        if self._output is None or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_REDRAWS:
            self.draw()

    def draw(self) -> None:
        """Draw the latest state now."""
        if self._undrawn is None:
            return
        content = {"text/plain": printable(self._undrawn)}
        if self._output is None:
            self._output = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)
        self._undrawn, self._drawn_at = None, time.monotonic()


@contextmanager
def _notebook_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    bar, done = NotebookBar(), 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        fraction = min(done / max(total, 1), 1.0)
        bar.show(fraction, f"{fraction:.0%} {title}")

    advance(0)
    try:
        yield advance
    finally:
        bar.draw()


@contextmanager
def _terminal_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    line = bar.add_task(title, total=total)
    with bar:
        yield lambda amount: bar.advance(line, amount)


@contextmanager
def _logged_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    done, printed_at = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, printed_at
        done += amount
        if time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            notice(f"{title}: {done / max(total, 1):.0%}")

    yield advance
