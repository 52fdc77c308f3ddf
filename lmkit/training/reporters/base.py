"""The base class of reporters, and the formatting of a row of metrics as JSON or as a line of text."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lmkit.config import Config
from lmkit.messages import printable

Row = dict[str, Any]  # `split` is text; every other value is a number

_SPECIAL_FORMATS = {"lr": ".3g", "wps": ",.0f", "ppl": ",.2f", "gflops": ",.0f", "mfu": ".1f"}
_ONLY_IN_JSON = ("split", "num_updates", "loss_nats", "ntokens", "nsentences", "sample_size")


class Status(NamedTuple):
    """The state of a training after one update, which `Reporter.status` receives."""

    updates: int  # made so far
    total: int | None  # the updates that the run will make, if that is known
    epoch: int
    metrics: Mapping[str, float]  # of the last update alone

    @property
    def figures(self) -> Mapping[str, float]:
        """The older name of `metrics`."""
        return self.metrics


class Reporter:
    """The base class of reporters, which receive a run's metrics. Override the methods that you need.

    Register a subclass with `register_reporter`, and choose it with `--reporter NAME`. It runs on rank 0 only.

    Args:
        cfg: The values of the reporter's own options.
        run: The config of the whole run, with sections such as `run.checkpoint` and `run.optimization`.
    """

    def __init__(self, cfg: Any, run: Config) -> None:
        self.cfg, self.run = cfg, run

    def start(self, updates: int) -> None:
        """Called once when training starts. `updates` is 0, or the number of updates that a resumed run has made."""

    def status(self, status: Status) -> None:
        """Called after every update with its `updates`, `total`, `epoch` and `metrics`. It must be quick."""

    def row(self, row: Row) -> None:
        """Called with each row of the log: a dict of "split", "num_updates", "loss" and the other metrics."""

    def close(self) -> None:
        """Called when the run ends, also after an error. Close files and connections here."""


def to_json(row: Row) -> str:
    """Return a dict of logged metrics as one line of JSON. Infinity and NaN, which JSON lacks, become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


def to_line(row: Row) -> str:
    """Return a dict of logged metrics as a line for people to read, such as "valid | update 100 | loss 5.210"."""
    metrics = [
        f"{name} {value:{_SPECIAL_FORMATS.get(name, '.3f' if isinstance(value, float) else '')}}"
        for name, value in row.items()
        if name not in _ONLY_IN_JSON
    ]
    update = [f"update {row['num_updates']}"] if "num_updates" in row else []
    return printable(" | ".join([row["split"], *update, *metrics]))
