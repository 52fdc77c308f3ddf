"""The results of a sweep as a table of text, as JSON Lines and as CSV."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from lmkit.api.sweeps.groups import as_text
from lmkit.messages import emit, printable

Summary = dict[str, Any]  # the results of one setting, as `lmkit.summarize` describes them

_DECIMALS = {"update": 0, "ppl": 2}
# Where a spreadsheet would see a formula start. In some languages it splits cells at semicolons, despite the quotes.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+@-])")


def print_table(summaries: Sequence[Summary], as_json: bool) -> None:
    """Print a row for each setting on standard output, and below them the runs that are not in the means."""
    if as_json:
        for summary in summaries:
            emit(json.dumps(summary))
        return
    options, metrics = _keys(summaries, "setting"), _keys(summaries, "mean")
    rows = [[*options, "runs", *metrics]]
    for summary in summaries:
        setting, runs, averaged = summary["setting"], summary["runs"], summary["averaged"]
        values = [as_text(setting[name]) if name in setting else "" for name in options]
        count = str(runs) if averaged == runs else f"{averaged} of {runs}"
        rows.append([*values, count, *(_mean_and_spread(summary, metric) for metric in metrics)])
    rows = [[_on_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        emit("  ".join(map(str.ljust, row, widths)).rstrip())
    for summary in summaries:
        for run in summary["left_out"]:
            emit(_on_one_line(f"Left out {_describe(run)}"))


def _keys(summaries: Sequence[Summary], part: str) -> list[str]:
    return list(dict.fromkeys(name for summary in summaries for name in summary[part]))


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _describe(run: dict[str, str]) -> str:
    return f"{run['folder']}: {run['status']}. {run['reason']}".rstrip()


def _mean_and_spread(summary: Summary, metric: str) -> str:
    mean, std = summary["mean"].get(metric), summary["std"].get(metric)
    if mean is None:
        return "nan" if metric in summary["mean"] else "-"
    decimals = _DECIMALS.get(metric, 3)
    form = ".2e" if abs(mean) >= 1e9 or 0 < abs(mean) < 1e-3 else f".{decimals}f"
    return f"{mean:{form}}" if std is None else f"{mean:{form}} ± {std:{form}}"


def to_csv(summaries: Sequence[Summary]) -> bytes:
    """Return the table as a CSV file, with the columns `METRIC_mean` and `METRIC_std` for each metric."""
    options = _keys(summaries, "setting")
    metrics = [(metric, part) for metric in _keys(summaries, "mean") for part in ("mean", "std")]
    rows: list[list[Any]] = [[*options, "runs", "averaged", *map("_".join, metrics), "left_out"]]
    for summary in summaries:
        values = [summary["setting"].get(name) for name in options]
        results = [summary[part].get(metric) for metric, part in metrics]
        left_out = " ".join(map(_describe, summary["left_out"]))
        rows.append([*values, summary["runs"], summary["averaged"], *results, left_out])
    stream = io.StringIO()
    csv.writer(stream).writerows([_cell(value) for value in row] for row in rows)
    text = stream.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the byte order mark


def _cell(value: Any) -> Any:
    """Return a number as it is, and anything else as text that a spreadsheet does not take for a formula."""
    if value is None or type(value) in (int, float):
        return value
    return _FORMULA_START.sub(r"\1'", printable(as_text(value)))
