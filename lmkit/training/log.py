"""A run's rows, on their way to `metrics.jsonl` and to every reporter."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from lmkit.config import Config
from lmkit.errors import RunError, UserError, suggestion
from lmkit.files import atomic_write
from lmkit.messages import notice
from lmkit.registry import REPORTERS
from lmkit.training.record import record_launch
from lmkit.training.reporters.base import Reporter, Row, Status, to_json

METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"

_FORMATS = {"json": "json", "simple": "simple", "progress": "progress", "tqdm": "progress", "none": "none"}


class Log:
    def __init__(self, cfg: Config, folder: Path | None = None, is_first: bool = True) -> None:
        """With `folder`, rows are also appended to its metrics.jsonl. Only the first rank's log does anything."""
        self._cfg, self._metrics = cfg, folder / METRICS if folder and is_first else None
        self._files = [path for path in (self._metrics, cfg.common.log_file) if path and is_first]
        self._reporters: list[Reporter] = []
        for name in _reporter_names(cfg) if is_first else ():
            entry = REPORTERS[name]
            own = cfg.reporter if name == cfg.names.get("reporter") else entry.options()()
            self._reporters.append(entry.target(own, cfg))
        if cfg.common.log_file and is_first:
            try:
                Path(cfg.common.log_file).expanduser().open("a").close()
            except OSError as error:
                raise UserError(f"Cannot write --log-file {cfg.common.log_file}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for reporter in self._reporters:
            reporter.close()

    def start(self, updates: int, fingerprint: dict[str, Any]) -> None:
        """Training goes on after this update, on the data of that fingerprint."""
        if self._metrics:
            with _writing(self._metrics.parent):
                record_launch(self._metrics.parent, self._cfg, updates, fingerprint)
                if self._metrics.exists():
                    _set_aside_rows_after(updates, self._metrics)
        for reporter in self._reporters:
            reporter.start(updates)

    def status(self, status: Status) -> None:
        for reporter in self._reporters:
            reporter.status(status)

    def show(self, row: Row) -> None:
        """Print a row that has been recorded before."""
        for reporter in self._reporters[:1]:
            reporter.row(row)

    def write(self, row: Row) -> None:
        for path in self._files:
            with _writing(path), Path(path).expanduser().open("a", encoding="utf-8") as stream:
                stream.write(to_json(row) + "\n")
        for reporter in self._reporters:
            reporter.row(row)

    def keep_results(self, row: Row, results: list[dict[str, Any]] | None, is_best: bool) -> None:
        """A validation's figures and predictions, and a copy for the best checkpoint."""
        if results is None or not self._metrics:
            return
        content = json.dumps(json.loads(to_json(row)) | {"predictions": results}, indent=1).encode()
        for name in [row["split"], *[f"{row['split']}_best"] * is_best]:
            path = self._metrics.with_name(f"results_{name}.json")
            with _writing(path), atomic_write(path) as stream:
                stream.write(content + b"\n")


@contextlib.contextmanager
def _writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Make room, then resume.") from error


def _reporter_names(cfg: Config) -> list[str]:
    """The one for the console comes first."""
    common = cfg.common
    chosen = (common.log_format or "progress").lower()
    if chosen not in _FORMATS:
        hint = suggestion(chosen, _FORMATS) or f" It takes: {', '.join(_FORMATS)}."
        raise UserError(f"There is no --log-format {common.log_format}.{hint}")
    console = _FORMATS[chosen]
    if console == "progress" and (common.no_progress_bar or not sys.stderr.isatty()):
        console = "simple"
    services = {"tensorboard": common.tensorboard_logdir, "wandb": common.wandb_project}
    names = [console, *(name for name, is_on in services.items() if is_on), cfg.names.get("reporter")]
    return list(dict.fromkeys(name for name in names if name))


def _set_aside_rows_after(updates: int, path: Path) -> None:
    """Rows that a crash has torn, or whose updates will be made again, move to a file of their own."""
    kept: list[bytes] = []
    superseded: list[bytes] = []
    for line in path.read_bytes().splitlines():
        try:
            stands = 0 < json.loads(line)["num_updates"] <= updates
        except (ValueError, LookupError, TypeError, RecursionError):
            stands = False
        (kept if stands else superseded).append(line + b"\n")
    if superseded:
        with path.with_name(SUPERSEDED).open("ab") as stream:
            stream.writelines(superseded)
        notice(f"{len(superseded):,} rows of {path} are from beyond update {updates}; moved to {SUPERSEDED}.")
    with atomic_write(path) as stream:
        stream.writelines(kept)
