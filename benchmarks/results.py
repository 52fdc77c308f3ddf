"""The rows of the speed table, as Markdown and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    workload: str
    figure: str
    values: Sequence[float]  # one for each round
    target: float | None = None
    is_ceiling: bool = False  # whether less is better
    behind: str = ""  # the medians that a ratio is made of

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def against_target(self, value: float) -> float:
        """1 or more meets it."""
        assert self.target is not None
        return self.target / value if self.is_ceiling else value / self.target

    def line(self) -> str:
        goal = ""
        if self.target is not None:
            goal = (
                f"{'at most ' * self.is_ceiling}{self.target:g}{' (missed)' * (self.against_target(self.median) < 1)}"
            )
        spread = f"{min(self.values):.2f} to {max(self.values):.2f}"
        return f"| {self.workload} | {self.figure} | **{self.median:.2f}** | {spread} | {goal} | {self.behind} |"


HEADER = "\n| Workload | Figure | Median | Range | Target | From |\n|---|---|---|---|---|---|"


def ratio(
    workload: str,
    figure: str,
    top: Sequence[float],
    bottom: Sequence[float],
    unit: str,
    target: float | None,
    is_ceiling: bool = False,
) -> Result:
    """Taken within each round, since the machine's speed drifts."""
    medians = (f"{m:,.0f}" if (m := statistics.median(side)) >= 100 else f"{m:.3g}" for side in (top, bottom))
    values = [a / b for a, b in zip(top, bottom, strict=True)]
    return Result(workload, figure, values, target, is_ceiling, f"{' / '.join(medians)} {unit}")


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(results) if row.target is not None]
    figure = Figure((8, 0.26 * len(rows) + 0.9), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="the result over its target: right of the line meets it")
    for place, row in enumerate(rows):
        middle, ends = row.against_target(row.median), sorted(map(row.against_target, row.values))
        colour = "tab:blue" if middle >= 1 else "tab:orange"
        axes.plot([ends[0], ends[-1]], [place, place], color=colour)
        axes.plot(middle, place, "o", color=colour)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row.workload}: {row.figure}" for row in rows], fontsize=8)
    axes.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=110)
