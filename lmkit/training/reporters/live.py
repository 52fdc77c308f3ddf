"""A live progress bar with the loss, the speed and the time left, in a terminal or a Jupyter notebook."""

import datetime
import time
from typing import TYPE_CHECKING

from lmkit.messages import emit, results_stream
from lmkit.progress import NotebookBar, in_notebook
from lmkit.registry import register_reporter
from lmkit.training.reporters.base import Reporter, Row, Status, to_line

if TYPE_CHECKING:
    from rich.progress import Progress

_DECAY = 0.95  # of the running averages of the loss and the speed, for each update


@register_reporter("progress")
class LiveReporter(Reporter):
    """Redraws a progress bar after every update, and prints each row of metrics as a line."""

    _terminal_bar: "Progress | None" = None
    _notebook_bar: NotebookBar | None = None

    def start(self, updates: int) -> None:
        self._loss = self._speed = self._weight = 0.0
        self._first_update, self._started_at = updates, time.monotonic()
        if in_notebook():
            self._notebook_bar = NotebookBar()
            return
        from rich import progress
        from rich.console import Console

        self._terminal_bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
        )
        self._line = self._terminal_bar.add_task("starting", total=None, completed=updates)
        self._terminal_bar.start()

    def status(self, status: Status) -> None:
        self._loss = _DECAY * self._loss + status.metrics["loss"]
        self._speed = _DECAY * self._speed + status.metrics["wps"]
        self._weight = _DECAY * self._weight + 1
        text = f"epoch {status.epoch}, loss {self._loss / self._weight:.2f}, {self._speed / self._weight:,.0f} tokens/s"
        if self._terminal_bar:
            self._terminal_bar.update(self._line, completed=status.updates, total=status.total, description=text)
        elif self._notebook_bar and status.total:
            text = f"{status.updates}/{status.total} {text}, {self._time_left(status.updates, status.total)} left"
            self._notebook_bar.show(status.updates / status.total, text)
        elif self._notebook_bar:
            self._notebook_bar.show(None, f"update {status.updates}, {text}")

    def _time_left(self, updates: int, total: int) -> datetime.timedelta:
        seconds_per_update = (time.monotonic() - self._started_at) / (updates - self._first_update)
        return datetime.timedelta(seconds=round(seconds_per_update * max(total - updates, 0)))

    def row(self, row: Row) -> None:
        if self._terminal_bar and results_stream().isatty():
            self._terminal_bar.console.print(to_line(row), markup=False, emoji=False, highlight=False, soft_wrap=True)
        else:
            emit(to_line(row))

    def close(self) -> None:
        if self._terminal_bar:
            self._terminal_bar.stop()
        if self._notebook_bar:
            self._notebook_bar.draw()
