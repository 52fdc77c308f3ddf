"""The rows of the speed table, as Markdown and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

HEADER = "\n| Workload | Measure | Median | Range | From |\n|---|---|---|---|---|"
SPEED_OVER = "speed over "  # a measure that starts like this compares lmkit with the peer that it names


class Curve(NamedTuple):
    """A run's training loss over time."""

    name: str
    seconds: Sequence[float]
    losses: Sequence[float]


class Result(NamedTuple):
    """One row of the table."""

    workload: str
    measure: str
    values: Sequence[float]  # one for each round
    sides: tuple[float, ...] = ()  # for a ratio, the medians of its numerator and its denominator
    unit: str = ""  # of the sides
    curves: Sequence[Curve] = ()  # lmkit's default comes first

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def line(self) -> str:
        spread = f"{min(self.values):.2f} to {max(self.values):.2f}"
        sides = " / ".join(map(_rounded, self.sides))
        return f"| {self.workload} | {self.measure} | **{self.median:.2f}** | {spread} | {sides} {self.unit} |"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(workload: str, measure: str, top: Sequence[float], bottom: Sequence[float], unit: str) -> Result:
    """Return the row for a ratio. It is taken within each round, since the machine's speed drifts."""
    values = [a / b for a, b in zip(top, bottom, strict=True)]
    return Result(workload, measure, values, (statistics.median(top), statistics.median(bottom)), unit)


def plot(results: Sequence[Result], path: Path) -> None:
    """Draw lmkit's speed over each peer's as bars, and the learning curves beside them."""
    from matplotlib.figure import Figure

    speeds = [row for row in results if row.measure.startswith(SPEED_OVER)]
    learning = [row for row in results if row.curves]
    if not speeds:
        raise SystemExit("None of these benchmarks compares lmkit's speed with a peer's, so there is nothing to plot.")
    figure = Figure((10, 4.8), layout="constrained")
    panels = figure.subplot_mosaic([["speed", row.workload] for row in learning] or [["speed"]])
    _draw_speeds(panels["speed"], speeds)
    for row in learning:
        _draw_curves(panels[row.workload], row)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _draw_speeds(axes: Any, rows: Sequence[Result]) -> None:
    names = [f"{row.workload} / {row.measure.removeprefix(SPEED_OVER)}" for row in rows]
    spread = [[row.median - min(row.values) for row in rows], [max(row.values) - row.median for row in rows]]
    bars = axes.barh(names, [row.median for row in rows], xerr=spread, ecolor="gray")
    axes.bar_label(bars, [f"{row.median:.2f}x" for row in rows], padding=3, fontsize=9)
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_title("lmkit's speed over a peer's, on 2 CPU cores", loc="left", fontsize=10, fontweight="bold")
    axes.margins(x=0.12)
    axes.invert_yaxis()


def _draw_curves(axes: Any, row: Result) -> None:
    for curve, colour in zip(row.curves, ("tab:blue", "darkgray"), strict=True):
        axes.plot(curve.seconds, curve.losses, color=colour, label=curve.name)
    axes.set_title(f"The {row.workload} on Wikipedia", loc="left", fontsize=10, fontweight="bold")
    axes.set(xlabel="seconds", ylabel="training loss, in bits", xlim=(0, None))
    axes.legend(frameon=False)
