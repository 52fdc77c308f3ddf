"""The rows of the speed table, as Markdown and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HEADER = "\n| Workload | Measure | Median | Range | From |\n|---|---|---|---|---|"
SPEED_OVER = "speed over "  # a measure that starts like this compares lmkit with the peer that it names


class Result(NamedTuple):
    """One row of the table."""

    workload: str
    measure: str
    values: Sequence[float]  # one for each round
    sides: tuple[float, ...] = ()  # for a ratio, the medians of its numerator and its denominator
    unit: str = ""  # of the sides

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
    """Draw the median speed of lmkit and of its peers as bars, with one panel for each workload."""
    from matplotlib.figure import Figure

    speeds: dict[tuple[str, str], dict[str, float]] = {}
    for row in results:
        if row.measure.startswith(SPEED_OVER):
            bars = speeds.setdefault((row.workload, row.unit), {"lmkit": row.sides[0]})
            bars[row.measure.removeprefix(SPEED_OVER)] = row.sides[1]
    if not speeds:
        raise SystemExit("None of these benchmarks compares lmkit's speed with a peer's, so there is nothing to plot.")
    heights = [len(bars) for bars in speeds.values()]
    figure = Figure((8, 0.24 * sum(heights) + 0.35 * len(heights)), layout="constrained")
    panels = figure.subplots(len(speeds), squeeze=False, height_ratios=heights)[:, 0]
    for axes, ((workload, unit), bars) in zip(panels, speeds.items(), strict=True):
        colours = ["tab:blue" if name == "lmkit" else "silver" for name in bars]
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, [_rounded(speed) for speed in bars.values()], padding=3, fontsize=9)
        axes.set_title(f"{workload}, in {unit}", loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, 1.12 * max(bars.values())), frame_on=False)
        axes.tick_params(length=0, labelsize=9)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
