"""Writing and rotating a run's checkpoints, under fairseq's file names. A crash always leaves an intact one."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from lmkit.checkpoint.format import Checkpoint, DamagedCheckpoint, ForeignCheckpoint
from lmkit.checkpoint.own_checkpoints import (
    BEST,
    EPOCH_NAME,
    LAST,
    PREVIOUS,
    SCORED_NAME,
    UPDATE_NAME,
    OwnCheckpoints,
    Summary,
    has_checkpoint_name,
    starts_as_checkpoint,
)
from lmkit.checkpoint.run_record import RECORD, RunRecord
from lmkit.checkpoint.score_basis import ScoreBasis, basis_difference, score_basis
from lmkit.checkpoint.shards import SHARDS, remove_shards
from lmkit.config.schema import CheckpointConfig
from lmkit.errors import RunError, UserError
from lmkit.files import PARTIAL_SUFFIX, atomic_write
from lmkit.messages import notice, warn
from lmkit.ownership import command_inputs, not_ours


def newest_checkpoint(folder: Path, trust_last: bool = True) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None if the folder has no checkpoints.

    With `trust_last`, an intact checkpoint_last.pt is taken without reading the others. A run that does not write that
    file passes False, since the one in the folder may be stale.
    """
    others = sorted(path for path in folder.glob("checkpoint*") if has_checkpoint_name(path.name) and path.name != LAST)
    if not (folder / RECORD).exists():  # lmkit has not trained here, so ignore other programs' files
        others = [path for path in others if path.is_file() and starts_as_checkpoint(path)]
    intact, damaged = [], []
    for path in [folder / LAST, *others] if (folder / LAST).exists() else others:
        try:
            intact.append(Checkpoint.read(path))
        except DamagedCheckpoint:
            damaged.append(path)
        except ForeignCheckpoint as error:
            if path.name == LAST:
                raise UserError(f"{error} Choose another --save-dir; nothing was changed.") from None
        if path.name == LAST and intact and (trust_last or not intact[0].training):
            break
    if damaged and not intact:
        raise UserError(
            f"{damaged[0]} is damaged or is no checkpoint, and there is no whole one to resume from. "
            "Restore a copy, move it away, or start anew in another --save-dir."
        )
    newest = max(intact, key=lambda checkpoint: checkpoint.updates, default=None)
    if newest and folder / LAST in damaged:
        warn(f"{folder / LAST} is damaged. Using {newest.source}, from update {newest.updates}, instead.")
    return newest and _resumable(newest)


def _resumable(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.training:
        raise UserError(
            f"{checkpoint.source} holds a model without the state of its training, as lmkit-convert writes it. Move it "
            "away to resume from an earlier checkpoint, or give it to --finetune-from-model with another --save-dir."
        )
    return checkpoint


class SaveFolder:
    """Writes a run's checkpoints, and deletes old ones as the `--keep-*` flags say. Only rank 0 touches files."""

    def __init__(self, cfg: CheckpointConfig, newest: Checkpoint | None, record: RunRecord | None) -> None:
        """Open `--save-dir`. `newest` is its latest checkpoint, and `record` its run.json, or None except on rank 0."""
        self.path, self._cfg = Path(cfg.save_dir).expanduser(), cfg
        self.basis: ScoreBasis = {}  # the metric, data and options behind this launch's validation scores
        self._inputs = command_inputs()
        self._warned: set[str] = set()
        self._newest = newest and Path(newest.source)
        self._last_is_intact = self._newest in (None, self.path / LAST)
        if record:
            self._record, self._own = record, OwnCheckpoints(record)
            if newest:
                self._own.adopt(newest)

    def check_best_is_free(self) -> None:
        """Refuse a run whose checkpoint_best.pt would replace someone else's file."""
        if not self._own.may_replace(self.path / BEST) and self._newest != self.path / BEST:
            raise not_ours(self.path / BEST, "--save-dir")

    def names(self, updates: int, epoch: int, ends_epoch: bool, score: float | None, is_best: bool) -> list[str]:
        """Return the file names to save under at this point, apart from checkpoint_last.pt.

        `score` is the validation score, if the run has just validated.
        """
        cfg, names = self._cfg, []
        if ends_epoch and epoch % cfg.save_interval == 0 and not cfg.no_epoch_checkpoints:
            names.append(f"checkpoint{epoch}.pt")
        if cfg.save_interval_updates and updates % cfg.save_interval_updates == 0:
            names.append(update_name(epoch, updates))
        if is_best:
            names.append(BEST)
        if score is not None and cfg.keep_best_checkpoints > 0:
            kept = self._scored()[: cfg.keep_best_checkpoints]
            if len(kept) < cfg.keep_best_checkpoints or self._sort_key(score) < kept[-1][0]:
                metric = re.sub(r"[^\w@-]", "-", cfg.best_checkpoint_metric)
                names.append(f"checkpoint.best_{metric}_{score:.4f}_{updates}.pt")
        return names

    def has_better_model(self, score: float) -> bool:
        """Return whether checkpoint_best.pt is better than `score`, as it may be after resuming from an older file."""
        best = self._score_of_best()
        if best is None or self._sort_key(best) >= self._sort_key(score) or self._cfg.reset_meters:
            return False
        metric = self._cfg.best_checkpoint_metric
        self._once(notice, f"{self.path / BEST} stays until this run beats its {metric} of {best:.4g}.")
        return True

    def claim_shards(self, name: str) -> None:
        """List the folder shards/NAME in run.json before writing it, so that it is cleaned up even after a crash."""
        try:
            self._record.claim(f"{SHARDS}/{name}")
        except OSError as error:
            raise self.cannot_write(self.path / SHARDS / name, error) from error

    def save(self, checkpoint: Checkpoint, names: Sequence[str], epoch: int) -> None:
        """Write the checkpoint under each of `names` and as checkpoint_last.pt, then delete the expired checkpoints.

        checkpoint_last.pt comes last, so that a run which resumes from it finds the other files already on disk.
        """
        names = [name for name in names if self._may_write(name)]
        if not self._cfg.no_last_checkpoints:
            names.append(LAST)
        self._remove_partial_files()
        for name in names:
            try:
                self._write(checkpoint, name, copy_of=None if name == names[0] else names[0])
            except (OSError, RuntimeError) as error:  # torch turns a full disk into a RuntimeError
                raise self.cannot_write(self.path / name, error) from error
        try:
            for path in self._expired(checkpoint.updates, epoch):
                if not self._is_input(path):
                    path.unlink()
            self._remove_unused_shards()
        except (OSError, DamagedCheckpoint) as error:
            self._once(warn, f"Older checkpoints in {self.path} stay for the time being: {error}")

    @staticmethod
    def cannot_write(path: Path, error: BaseException) -> RunError:
        """Return the error to raise for a failed save, such as on a full disk."""
        cause = error if isinstance(error, OSError) else error.__context__
        return RunError(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or error}. The earlier checkpoints are intact: "
            "make room, then run the same command to resume."
        )

    def _may_write(self, name: str) -> bool:
        path = self.path / name
        if name == BEST or (self._own.may_replace(path) and not self._is_input(path)):
            return True
        self._once(warn, f"{path} is not written: a file of that name is there, which is not this run's to replace.")
        return False

    def _is_input(self, path: Path) -> bool:
        return os.path.realpath(path) in self._inputs

    def _once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(message)

    def _write(self, checkpoint: Checkpoint, name: str, copy_of: str | None) -> None:
        with atomic_write(self.path / name) as stream:
            if copy_of:
                with (self.path / copy_of).open("rb") as source:
                    shutil.copyfileobj(source, stream, 1 << 20)
            else:
                checkpoint.write(stream)
            stream.flush()
            if name == LAST:
                self._keep_previous()
            elif name == BEST:
                self._keep_best_unless_beaten(checkpoint.training["progress"]["best"])

    def _keep_previous(self) -> None:
        last, previous = self.path / LAST, self.path / PREVIOUS
        if not self._own.may_replace(last) or self._is_input(last):
            self._keep_as(last, "checkpoint_last.kept")
        elif last.exists() and self._last_is_intact and self._may_write(PREVIOUS):
            previous.unlink(missing_ok=True)
            _link_or_move(last, previous)
        self._last_is_intact = True

    def _keep_best_unless_beaten(self, score: float) -> None:
        path, best = self.path / BEST, self._score_of_best()
        is_beaten = best is not None and self._sort_key(score) <= self._sort_key(best)
        if os.path.lexists(path) and (not is_beaten or self._is_input(path)):
            self._keep_as(path, "checkpoint_best.kept")

    def _keep_as(self, path: Path, stem: str) -> None:
        """Give a file that is about to be replaced a second name, which lmkit never removes."""
        names = (self.path / f"{stem}{number}.pt" for number in itertools.count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        _link_or_move(path, kept)
        self._inputs -= {os.path.realpath(path)}
        notice(f"The earlier {path} is kept as {kept.name}.")

    def _score_of_best(self) -> float | None:
        """Return the validation score of checkpoint_best.pt, or None if this run did not write that file.

        It is also None if the metric, the validation data or the options have changed since.
        """
        summary = self._own.own_summary(self.path / BEST)
        if not summary or not self._is_comparable(summary):
            return None
        best: float | None = summary.training["progress"]["best"]
        return best

    def _is_comparable(self, summary: Summary) -> bool:
        if not summary.training:
            return False
        return not basis_difference(score_basis(summary.config, summary.training.get("valid_data")), self.basis)

    def _remove_partial_files(self) -> None:
        """Remove the temporary files of interrupted saves. Those of lmkit 0.1.0 end in a plain `.partial`."""
        for path in self.path.glob(".checkpoint*.partial"):
            name = path.name[1:].removesuffix(PARTIAL_SUFFIX).removesuffix(".partial")
            with contextlib.suppress(OSError):
                if has_checkpoint_name(name) and (path.name.endswith(PARTIAL_SUFFIX) or starts_as_checkpoint(path)):
                    path.unlink()

    def _remove_unused_shards(self) -> None:
        """Delete the run's shard folders that no checkpoint here refers to, counting copies that the user has made."""
        if recorded := {name for name in self._record.files if re.fullmatch(rf"{SHARDS}/[\w-]+", name)}:
            used = {summary.shards for path in self.path.iterdir() if (summary := self._own.summary(path))}
            for name in recorded - used:
                remove_shards(self.path / name)
                self._record.forget(name)

    def _expired(self, updates: int, epoch: int) -> list[Path]:
        cfg, expired = self._cfg, []
        if cfg.keep_last_epochs > 0:
            expired += [path for _, path in self._numbered(EPOCH_NAME, epoch)[cfg.keep_last_epochs :]]
        if cfg.keep_interval_updates > 0:
            every = cfg.keep_interval_updates_pattern
            rotating = [path for n, path in self._numbered(UPDATE_NAME, updates) if every < 1 or n % every]
            expired += rotating[cfg.keep_interval_updates :]
        if cfg.keep_best_checkpoints > 0:
            expired += [path for _, path in self._scored()[cfg.keep_best_checkpoints :]]
        return expired

    def _numbered(self, kind: re.Pattern[str], now: int) -> list[tuple[int, Path]]:
        """Return (epoch or update, path) for the run's files whose names match `kind`, newest first.

        Files numbered above `now` are left out. They exist after resuming from an older checkpoint.
        """
        found = [(int(match[1]), path) for path in self.path.iterdir() if (match := kind.fullmatch(path.name))]
        return sorted(((n, path) for n, path in found if n <= now and self._own.own_summary(path)), reverse=True)

    def _scored(self) -> list[tuple[float, Path]]:
        """Return (sort key, path) for this run's `--keep-best-checkpoints` files, best first.

        Files that were scored with another metric, other data or other options than the present ones are left out.
        """
        found = []
        for path in self.path.iterdir():
            match = SCORED_NAME.fullmatch(path.name)
            if match and (summary := self._own.own_summary(path)) and self._is_comparable(summary):
                found.append((self._sort_key(float(match[2])), path))
        return sorted(found)

    def _sort_key(self, score: float) -> float:
        """Return the score with the sign that makes lower better."""
        return -score if self._cfg.maximize_best_checkpoint_metric else score


def update_name(epoch: int, updates: int) -> str:
    """Return the file name of a checkpoint that is saved in the middle of an epoch."""
    return f"checkpoint_{epoch}_{updates}.pt"


def _link_or_move(path: Path, second: Path) -> None:
    try:
        os.link(path, second)
    except OSError:  # a file system without links
        path.replace(second)
