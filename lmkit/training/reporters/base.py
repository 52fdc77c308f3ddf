"""The reporter contract, and the two ways to write a row down."""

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
    """A run, after one update."""

    updates: int
    total: int | None
    epoch: int
    figures: Mapping[str, float]  # of that update alone


class Reporter:
    """The base of destinations for the log's rows."""

    def __init__(self, cfg: Any, run: Config) -> None:
        self.cfg, self.run = cfg, run

    def start(self, updates: int) -> None:
        """Training begins, or goes on after this update."""

    def status(self, status: Status) -> None:
        """Called after every update, so it must be quick."""

    def row(self, row: Row) -> None:
        """The figures of a log interval or of a validation."""

    def close(self) -> None:
        """Called however the run ends."""


def to_json(row: Row) -> str:
    """JSON has no infinity, so a figure that is not finite becomes null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})


def to_line(row: Row) -> str:
    figures = [
        f"{name} {value:{_SPECIAL_FORMATS.get(name, '.3f' if isinstance(value, float) else '')}}"
        for name, value in row.items()
        if name not in _ONLY_IN_JSON
    ]
    update = [f"update {row['num_updates']}"] if "num_updates" in row else []
    return printable(" | ".join([row["split"], *update, *figures]))
