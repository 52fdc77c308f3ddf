"""The log of a run: it writes rows of metrics into `metrics.jsonl`, and passes them to every reporter."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from lmkit.checkpoint.own_checkpoints import has_checkpoint_name
from lmkit.checkpoint.run_record import METRICS, RECORD, Ending, RunRecord
from lmkit.config import Config
from lmkit.errors import RunError, UserError, suggestion
from lmkit.files import atomic_write
from lmkit.messages import STANDARD_OUTPUT, notice, warn
from lmkit.ownership import not_ours, refuse_input
from lmkit.progress import in_notebook
from lmkit.registry import REPORTERS
from lmkit.training.reporters.base import Reporter, Row, Status, to_json
from lmkit.training.reporters.services import WANDB_ID

SUPERSEDED = "metrics.superseded.jsonl"

_FORMATS = {"json": "json", "simple": "simple", "progress": "progress", "tqdm": "progress", "none": "none"}


class Log:
    """Sends rows of metrics to the log files and the reporters. Use it in a `with` block, which closes the reporters.

    Args:
        cfg: The run's config, which chooses the reporters.
        record: The save folder's run.json. With it, rows also go into that folder's metrics.jsonl.
        is_first: Whether this is rank 0. The log of any other rank writes nothing.
    """

    def __init__(self, cfg: Config, record: RunRecord | None = None, is_first: bool = True) -> None:
        self._cfg, self._record = cfg, record
        self._files = [record.folder / METRICS] if record else []
        self._is_training = False
        self.unrecorded_rows: list[Row] | None = None if record else []  # kept only if there is no metrics.jsonl
        # In training, a failure to log must not cost a save. So it is only noted, and the trainer saves and stops.
        self.failure: RunError | None = None
        self.reader_has_left = False  # standard output is a pipe that was closed, as by `head`
        self._reporters: list[Reporter] = []
        for name in _reporter_names(cfg) if is_first else ():
            entry = REPORTERS[name]
            own = cfg.reporter if name == cfg.names.get("reporter") else entry.options()()
            self._reporters.append(entry.target(own, cfg))
        if cfg.common.log_file and is_first:
            self._files.append(Path(cfg.common.log_file).expanduser())
            refuse_input(self._files[-1], "--log-file")
            if has_checkpoint_name(self._files[-1].name) or self._files[-1].name == RECORD:
                raise UserError(f"--log-file {cfg.common.log_file} is named like a run's own files. Choose another.")
            try:
                self._files[-1].open("a").close()
            except OSError as error:
                raise UserError(f"Cannot write --log-file {cfg.common.log_file}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._tell_reporters(lambda reporter: reporter.close())

    def start(self, updates: int, fingerprint: dict[str, Any]) -> None:
        """Record that training starts after `updates` updates, on the data with this fingerprint."""
        if self._record:
            with self._writing(self._record.folder):
                self._record.add_launch(self._cfg.to_dict(), updates, fingerprint, self._cfg.given)
                _set_aside_rows_after(updates, self._record)
        self._is_training = True
        self._tell_reporters(lambda reporter: reporter.start(updates))

    def end(self, status: Ending, reason: str = "") -> None:
        """Record in run.json how the training has ended."""
        if self._record:
            self._record.end_launch(status, reason)

    def status(self, status: Status) -> None:
        """Pass the state after an update to the reporters, for their live displays."""
        self._tell_reporters(lambda reporter: reporter.status(status))

    def show(self, row: Row) -> None:
        """Print a row of metrics on the console only, without adding it to the log files."""
        for reporter in self._reporters[:1]:
            reporter.row(row)

    def write(self, row: Row) -> None:
        """Append a row of metrics to the log files, and pass it to every reporter, such as the console's."""
        if self.unrecorded_rows is not None and self._reporters:
            self.unrecorded_rows.append(json.loads(to_json(row)))
        if self._cfg.common.log_file and self._files:
            refuse_input(self._files[-1], "--log-file")  # more inputs may have been opened by now
        for path in self._files:
            with self._writing(path), path.open("a", encoding="utf-8") as stream:
                stream.write(to_json(row) + "\n")
        self._tell_reporters(lambda reporter: reporter.row(row))

    def keep_results(self, row: Row, results: list[dict[str, Any]] | None, is_best: bool) -> None:
        """Write a validation's metrics (`row`) and predictions (`results`) to results_SPLIT.json in the save folder.

        If `is_best`, they also go to results_SPLIT_best.json. If `results` is None, nothing is written.
        """
        if results is None or not self._record:
            return
        content = json.dumps(json.loads(to_json(row)) | {"predictions": results}, indent=1).encode()
        for name in [row["split"], f"{row['split']}_best"] if is_best else [row["split"]]:
            path = self._record.folder / f"results_{name}.json"
            with self._writing(path):
                if not self._record.claim(path.name):
                    warn(f"{path} is not written: a file of that name is there, which this run did not write.")
                    continue
                with atomic_write(path) as stream:
                    stream.write(content + b"\n")

    def _tell_reporters(self, call: Callable[[Reporter], None]) -> None:
        """Apply `call` to each reporter. In training, a reporter that cannot write is dropped and the run goes on."""
        for reporter in list(self._reporters):
            try:
                call(reporter)
            except OSError as error:
                if not self._is_training:
                    raise
                self._reporters.remove(reporter)
                with contextlib.suppress(OSError):
                    reporter.close()
                if isinstance(error, BrokenPipeError) and error.filename == STANDARD_OUTPUT:
                    self.reader_has_left = True
                else:
                    warn(f"Training goes on without {type(reporter).__name__}, which cannot write: {error}")

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Catch a failure to write `path` in the block, and keep it as a `RunError` in `self.failure`.

        Outside training it is also raised at once. In training it is not, so that the trainer can save first.
        """
        try:
            yield
        except OSError as error:
            self.failure = RunError(f"Cannot write {path}: {error.strerror}. Make room, then resume.")
            if not self._is_training:
                raise self.failure from error


def claim_logs(record: RunRecord, cfg: Config, is_resumed: bool) -> None:
    """List the log files, such as metrics.jsonl, in the save folder's run.json (`record`) as written by this run.

    Raises a `UserError` if a file that the run did not write has one of their names.
    """
    if not record.lists_files and (record.exists or is_resumed):
        record.adopt_files(path.name for path in record.folder.iterdir() if _is_log(path))
    if SUPERSEDED not in record.files and (record.folder / SUPERSEDED).exists():
        raise not_ours(record.folder / SUPERSEDED, "--save-dir")
    for name in [METRICS, WANDB_ID] if cfg.common.wandb_project else [METRICS]:
        if not record.claim(name):
            raise not_ours(record.folder / name, "--save-dir")


def _is_log(path: Path) -> bool:
    """Return whether a file looks like one of lmkit's logs, such as metrics.jsonl, by its name and first bytes.

    This recognises the logs in a save folder whose run.json does not list the files that the run wrote.
    """
    if not path.is_file():
        return False
    starts = {METRICS: b'{"split": ', SUPERSEDED: b'{"'}
    if path.match("results_*.json"):
        starts[path.name] = b'{\n "split": '
    if path.name in starts:
        with path.open("rb") as stream:
            return starts[path.name].startswith(stream.read(len(starts[path.name])))
    return path.name == WANDB_ID


def _reporter_names(cfg: Config) -> list[str]:
    """Return the names of the reporters that the options turn on. The reporter for the console comes first."""
    common = cfg.common
    chosen = (common.log_format or "progress").lower()
    if chosen not in _FORMATS:
        hint = suggestion(chosen, _FORMATS) or f" It takes: {', '.join(_FORMATS)}."
        raise UserError(f"There is no --log-format {common.log_format}.{hint}")
    console = _FORMATS[chosen]
    can_redraw = sys.stderr.isatty() or in_notebook()
    if console == "progress" and (common.no_progress_bar or not can_redraw):
        console = "simple"
    services = {"tensorboard": common.tensorboard_logdir, "wandb": common.wandb_project}
    names = [console, *(name for name, is_on in services.items() if is_on), cfg.names.get("reporter")]
    return list(dict.fromkeys(name for name in names if name))


def _set_aside_rows_after(updates: int, record: RunRecord) -> None:
    """Move the lines of metrics.jsonl that are from after update `updates` to metrics.superseded.jsonl.

    A resumed run makes those updates again. Lines that a crash has cut short are moved too.
    """
    path = record.folder / METRICS
    if not path.exists():
        return
    kept: list[bytes] = []
    superseded: list[bytes] = []
    for line in path.read_bytes().splitlines():
        try:
            is_kept = 0 < json.loads(line)["num_updates"] <= updates
        except (ValueError, LookupError, TypeError, RecursionError):
            is_kept = False
        if is_kept:
            kept.append(line + b"\n")
        else:
            superseded.append(line + b"\n")
    if superseded:
        record.claim(SUPERSEDED)  # `claim_logs` has seen that the name is free
        with path.with_name(SUPERSEDED).open("ab") as stream:
            stream.writelines(superseded)
        notice(f"{len(superseded):,} rows of {path} are from beyond update {updates}; moved to {SUPERSEDED}.")
    with atomic_write(path) as stream:
        stream.writelines(kept)
