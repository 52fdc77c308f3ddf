"""The command `lmkit-plot`."""

import json
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkit.config.flags import Parser
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError, import_extra, suggestion
from lmkit.files import write_output
from lmkit.messages import emit, notice, printable, warn
from lmkit.ownership import note_input, refuse_input

_TITLES = {"loss": "loss (bits)", "lr": "learning rate", "wps": "tokens a second", "ppl": "perplexity"}
_ONLY_TRAINING = ("lr", "wps", "gflops", "mfu")
_MARKERS = "os^Dv"
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_MARGIN = 4.6, 3.7, 0.2  # inches
_LEGEND_COLUMNS = 4  # at most
_LABEL_WIDTH = 45  # characters on a line of the legend, for each panel
_DPI = 130

Rows = list[dict[str, Any]]


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = Parser("lmkit-plot", description="Plot the loss and other metrics of one or more runs.", add_help=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run's save folder, or its metrics.jsonl")
    parser.add_argument(
        "--output",
        "--out",
        "-o",
        metavar="FILE",
        type=Path,
        default=Path("curves.png"),
        help="the .png, .svg or .pdf file to write (default: curves.png)",
    )
    parser.add_argument(
        "--metrics",
        metavar="NAMES",
        default="loss,lr,wps",
        help="the metrics to plot, separated by commas (default: loss,lr,wps, where wps is tokens a second)",
    )
    parser.add_argument(
        "--label", action="append", default=[], help="a run's name in the legend; give it once for each RUN"
    )
    parser.add_argument(
        "--user-dir", metavar="PATH", action="append", help="has no effect, since plotting needs no plugin"
    )
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    options = parser.parse_intermixed_args(argv)
    if options.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {options.output} must end in .png, .svg or .pdf.")
    if options.label and len(options.label) != len(options.runs):
        raise UserError(f"There are {len(options.runs)} runs and {len(options.label)} --label. Give one for each.")
    output = options.output.expanduser()
    for log in map(_log_file, options.runs):
        note_input(log)
    refuse_input(output, "--output")
    runs = list(zip(options.label or map(str, options.runs), map(_read, options.runs), strict=True))
    metrics = options.metrics.replace(",", " ").split()
    logged = {key for _, rows in runs for row in rows for key in row}
    for metric in metrics or ["--metrics"]:
        if metric not in logged - {"split"}:
            hint = suggestion(metric, logged) or f" They have: {', '.join(sorted(logged))}"
            raise UserError(f"No run has logged {metric}.{hint}")
    figure = _draw(runs, metrics)
    with write_output(output, "--output") as stream:
        figure.savefig(stream, format=output.suffix.lower().removeprefix("."), dpi=_DPI)
    notice(f"Wrote {options.output}.")
    return 0


def _log_file(run: Path) -> Path:
    path = run.expanduser()
    return path / "metrics.jsonl" if path.is_dir() else path


def _read(run: Path) -> Rows:
    """Return the rows of a run's log. A last line that is cut short is left out, with a warning."""
    path = _log_file(run)
    lines = [(number, line) for number, line in TextFile(path).lines() if line.strip()]
    rows = []
    for number, line in lines:
        try:
            row = json.loads(line)
            rows.append(
                row | {"split": str(row["split"]).removesuffix("_tail"), "num_updates": float(row["num_updates"])}
            )
        except (ValueError, LookupError, TypeError, RecursionError):
            if number != lines[-1][0] or not rows:
                raise UserError(f"{path}, line {number} is not a row of lmkit's log. Mend or remove it.") from None
            warn(f"{path}, line {number} is cut short, as by a run that is still writing, and is left out.")
    if not rows:
        raise UserError(f"{path} has no rows yet.")
    return rows


def _draw(runs: Sequence[tuple[str, Rows]], metrics: Sequence[str]) -> Any:
    """Return a figure with a panel for each metric. Each run has a colour, and its validations have markers."""
    figure = import_extra("matplotlib.figure", "logs", "lmkit-plot").Figure(
        (_PANEL_WIDTH * len(metrics), _PANEL_HEIGHT), dpi=_DPI, layout="constrained"
    )
    legend: dict[str, Any] = {}
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for colour, (label, rows) in enumerate(runs):
            others = sorted({row["split"] for row in rows} - {"train"}) if metric not in _ONLY_TRAINING else []
            for split in ["train", *others]:
                numbers = (row for row in rows if row["split"] == split and isinstance(row.get(metric), int | float))
                points = sorted((row["num_updates"], row[metric]) for row in numbers if math.isfinite(row[metric]))
                if not points:
                    continue
                if split == "train":
                    style = {"linestyle": "-", "marker": "." if len(points) == 1 else ""}
                else:
                    style = {"linestyle": ":", "marker": _MARKERS[others.index(split) % len(_MARKERS)]}
                updates, values = zip(*points, strict=True)
                (line,) = axes.plot(updates, values, color=f"C{colour}", markersize=5, **style)
                legend[printable(f"{label}, {split}")] = line
        axes.set_title(_TITLES.get(metric, printable(metric)), parse_math=False)
        axes.set_xlabel("update")
        axes.grid(alpha=0.3)
        if metric in _ONLY_TRAINING:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    _add_legend(figure, legend)
    return figure


def _add_legend(figure: Any, lines: dict[str, Any]) -> None:
    """Put a legend below the panels, in as many columns as fit, and enlarge the figure to hold it."""
    width, height = figure.get_size_inches()
    labels = [textwrap.fill(label, _LABEL_WIDTH * len(figure.axes), break_on_hyphens=False) for label in lines]
    for columns in range(_LEGEND_COLUMNS, 0, -1):
        legend = figure.legend(lines.values(), ["label"] * len(lines), loc="outside lower center", ncols=columns)
        for text, label in zip(legend.get_texts(), labels, strict=True):  # set late, so that $ and _ are not markup
            text.set(text=label, parse_math=False)
        legend_width, legend_height = legend.get_window_extent().size / figure.dpi
        needed_width = 1.05 * legend_width + _LEGEND_MARGIN  # text is a little wider in some file formats
        if needed_width <= width or columns == 1:
            break
        legend.remove()
    figure.set_size_inches(max(width, needed_width), height + legend_height)
