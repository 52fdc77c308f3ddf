"""The command `lmkit-plot`."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmkit.api.sweeps.groups import group_runs
from lmkit.api.sweeps.record import SWEEP_RECORD
from lmkit.api.sweeps.runs import Rows, find_runs, read_log
from lmkit.checkpoint.run_record import METRICS
from lmkit.config.flags import Parser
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
_USUAL_COLOURS = 10  # matplotlib then starts again with its first

Curve = tuple[str, Sequence[Rows]]  # a name for the legend, and the logs of the runs whose mean is drawn


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = Parser("lmkit-plot", description="Plot the loss and other metrics of one or more runs.", add_help=False)
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        type=Path,
        help="a run's save folder or its metrics.jsonl; or a sweep's folder, which gives each setting's mean over "
        "seeds, with a band of one standard deviation",
    )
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
        help="the metrics to plot, separated by commas (default: loss, the metric that chose the best checkpoint, lr "
        "and wps, which is tokens a second)",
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
    labels = options.label or [None] * len(options.runs)
    curves = []
    for path, label in zip(options.runs, labels, strict=True):
        curves += _curves(path, label, is_alone=len(options.runs) == 1)
    refuse_input(output, "--output")
    logged = {key for _, runs in curves for rows in runs for row in rows for key in row}
    metrics = _default_metrics(logged) if options.metrics is None else options.metrics.replace(",", " ").split()
    if not metrics:
        raise UserError("--metrics names no metric. Give some, as in --metrics loss,lr, or drop the flag.")
    for metric in metrics:
        if metric not in logged - {"split"}:
            hint = suggestion(metric, logged) or f" They have: {', '.join(sorted(logged))}"
            raise UserError(f"No run has logged {metric}.{hint}")
    figure = _draw(curves, metrics)
    with write_output(output, "--output") as stream:
        figure.savefig(stream, format=output.suffix.lower().removeprefix("."), dpi=_DPI)
    notice(f"Wrote {options.output}.")
    return 0


def _default_metrics(logged: set[str]) -> list[str]:
    """Return the metrics to plot, given the logs' keys. One that chooses the best checkpoint has a `best_` key."""
    choosing = sorted(name for name in logged if f"best_{name}" in logged)
    return list(dict.fromkeys(["loss", *choosing, "lr", "wps"]))


def _curves(path: Path, label: str | None, is_alone: bool) -> list[Curve]:
    """Return the curve of a run, or for a folder of runs a curve for each setting."""
    source = path.expanduser()
    if source.is_dir() and ((source / SWEEP_RECORD).exists() or not (source / METRICS).exists()):
        return _curves_by_setting(source, label or ("" if is_alone else str(path)))
    log = source / METRICS if source.is_dir() else source
    note_input(log)
    if not (rows := read_log(log)):
        raise UserError(f"{log} has no rows yet.")
    return [(label or str(path), [rows])]


def _curves_by_setting(folder: Path, prefix: str) -> list[Curve]:
    """Return each setting's finished runs, or if it has none, those that have begun to log."""
    curves: list[Curve] = []
    for group in group_runs(find_runs(folder)):
        logged = [run for run in group.runs if run.rows]
        finished = [run for run in logged if run.status == "finished"]
        shown = finished or logged
        for run in group.runs:
            if run not in shown:
                warn(f"Left out {run.folder}: {run.status}. {run.reason}".rstrip())
        count = str(len(shown)) if len(shown) == len(group.runs) else f"{len(shown)} of {len(group.runs)}"
        note = f"{count} run{'' if len(group.runs) == 1 else 's'}{'' if finished else ', not finished'}"
        name = ", ".join(part for part in (prefix, group.label) if part) or str(folder)
        if shown:
            curves.append((f"{name} ({note})", [run.rows for run in shown]))
    if not curves:
        raise UserError(f"No run in {folder} has logged a row yet.")
    return curves


def _points(rows: Rows, split: str, metric: str) -> list[tuple[float, float]]:
    numbers = (row for row in rows if row["split"] == split and isinstance(row.get(metric), int | float))
    return sorted((row["num_updates"], row[metric]) for row in numbers if math.isfinite(row[metric]))


def _mean_and_spread(runs: Sequence[Sequence[tuple[float, float]]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the updates at which any run has a point, and the runs' mean and standard deviation there.

    Seeds may end their epochs at different updates, so each run is interpolated between its first and its last point.
    """
    updates = np.unique([update for points in runs for update, _ in points])
    tables = [np.array(points) for points in runs]  # each [points, 2]
    values = np.array([np.interp(updates, each[:, 0], each[:, 1], left=np.nan, right=np.nan) for each in tables])
    mean, counts = np.nanmean(values, axis=0), np.isfinite(values).sum(0)
    squares = np.nansum((values - mean) ** 2, axis=0)
    return updates, mean, np.sqrt(squares / np.maximum(counts - 1, 1))


def _draw(curves: Sequence[Curve], metrics: Sequence[str]) -> Any:
    """Return a figure with a panel for each metric. Each curve has a colour, and its validations have markers."""
    colours = [f"C{index}" for index in range(len(curves))]
    if len(curves) > _USUAL_COLOURS:
        colours = import_extra("matplotlib", "logs", "lmkit-plot").colormaps["turbo"](np.linspace(0, 1, len(curves)))
    figure = import_extra("matplotlib.figure", "logs", "lmkit-plot").Figure(
        (_PANEL_WIDTH * len(metrics), _PANEL_HEIGHT), dpi=_DPI, layout="constrained"
    )
    legend: dict[str, Any] = {}
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for colour, (label, runs) in zip(colours, curves, strict=True):
            splits = {row["split"] for rows in runs for row in rows}
            others = sorted(splits - {"train"}) if metric not in _ONLY_TRAINING else []
            for split in ["train", *others]:
                by_run = [points for rows in runs if (points := _points(rows, split, metric))]
                if not by_run:
                    continue
                updates, mean, spread = _mean_and_spread(by_run)
                if split == "train":
                    style = {"linestyle": "-", "marker": "." if len(updates) == 1 else ""}
                else:
                    style = {"linestyle": ":", "marker": _MARKERS[others.index(split) % len(_MARKERS)]}
                (line,) = axes.plot(updates, mean, color=colour, markersize=5, **style)
                if len(by_run) > 1 and len(updates) > 1:
                    axes.fill_between(updates, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
                elif len(by_run) > 1:
                    axes.vlines(updates, mean - spread, mean + spread, color=colour, alpha=0.4, linewidth=4)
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
