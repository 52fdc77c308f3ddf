"""A live line in the terminal, with the loss, the speed and the time left. Rows scroll by above it."""

from typing import TYPE_CHECKING

from lmkit.messages import emit, results_stream
from lmkit.registry import register_reporter
from lmkit.training.reporters.base import Reporter, Row, Status, to_line

if TYPE_CHECKING:
    from rich.progress import Progress

_MEMORY = 0.95  # of the running averages, for each update


@register_reporter("progress")
class LiveReporter(Reporter):
    _display: "Progress | None" = None

    def start(self, updates: int) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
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
        self._line = self._display.add_task("starting", total=None, completed=updates)
        self._loss = self._speed = self._weight = 0.0
        self._display.start()

    def status(self, status: Status) -> None:
        assert self._display is not None
        self._loss = _MEMORY * self._loss + status.figures["loss"]
        self._speed = _MEMORY * self._speed + status.figures["wps"]
        self._weight = _MEMORY * self._weight + 1
        text = f"epoch {status.epoch}, loss {self._loss / self._weight:.2f}, {self._speed / self._weight:,.0f} tokens/s"
        self._display.update(self._line, completed=status.updates, total=status.total, description=text)

    def row(self, row: Row) -> None:
        if self._display and results_stream().isatty():
            self._display.console.print(to_line(row), markup=False, emoji=False, highlight=False, soft_wrap=True)
        else:
            emit(to_line(row))

    def close(self) -> None:
        if self._display:
            self._display.stop()
