"""A progress bar on standard error: live in a terminal, an occasional line in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lmkit.messages import is_silent, notice

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount of work done, out of `total`."""
    if is_silent() or not sys.stderr.isatty():
        done, last = 0.0, time.monotonic()

        def advance(amount: float) -> None:
            nonlocal done, last
            done += amount
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                notice(f"{title}: {done / max(total, 1):.0%}")

        yield advance
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        job = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(job, amount)
