"""The checkpoints of a run, under fairseq's names. At every moment at least one of them is whole."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from lmkit.config.schema import CheckpointConfig
from lmkit.errors import RunError, UserError
from lmkit.files import PARTIAL_SUFFIX, atomic_write
from lmkit.messages import warn
from lmkit.training.checkpoint import Checkpoint, DamagedCheckpoint, ForeignCheckpoint, shards_named_in
from lmkit.training.shards import SHARDS

LAST = "checkpoint_last.pt"
BEST = "checkpoint_best.pt"
PREVIOUS = LAST + ".bak"  # the last but one, in case the last is damaged later

_EPOCH = re.compile(r"checkpoint(\d+)\.pt")
_UPDATE = re.compile(r"checkpoint_\d+_(\d+)\.pt")
_SCORED = re.compile(r"checkpoint\.best_(.+)_(-?\d+\.\d+)_\d+\.pt")


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The checkpoint that a run in this folder goes on from. None only if the folder never had any."""
    others = [
        path
        for path in folder.glob("checkpoint*")
        if path.name in (BEST, PREVIOUS) or any(kind.fullmatch(path.name) for kind in (_EPOCH, _UPDATE, _SCORED))
    ]
    problem = None
    try:
        if (folder / LAST).exists():
            with contextlib.suppress(DamagedCheckpoint):
                return Checkpoint.read(folder / LAST)
            problem = f"{folder / LAST} is damaged"
        whole = []
        for path in sorted(others):
            with contextlib.suppress(DamagedCheckpoint):
                whole.append(Checkpoint.read(path))
    except ForeignCheckpoint as error:
        raise UserError(f"{error} Choose another --save-dir; nothing was changed.") from None
    if not whole and (problem or others):
        raise UserError(
            f"{problem or f'The checkpoints in {folder} are damaged'}, and there is no whole one to resume "
            "from. Restore a copy, or start anew in another --save-dir."
        )
    newest = max(whole, key=lambda checkpoint: checkpoint.updates, default=None)
    if newest and problem:
        warn(f"{problem}. Using {newest.source}, from update {newest.updates}, instead.")
    return newest


class SaveFolder:
    def __init__(self, cfg: CheckpointConfig, newest: Checkpoint | None) -> None:
        """`newest` is what `newest_checkpoint` has found there."""
        self.path, self._cfg = Path(cfg.save_dir).expanduser(), cfg
        self._last_is_whole = newest is None or Path(newest.source) == self.path / LAST

    def names(self, updates: int, epoch: int, ends_epoch: bool, score: float | None, is_best: bool) -> list[str]:
        """The names that are due, apart from checkpoint_last.pt. `score` is that of a fresh validation."""
        cfg, names = self._cfg, []
        if ends_epoch and epoch % cfg.save_interval == 0 and not cfg.no_epoch_checkpoints:
            names.append(f"checkpoint{epoch}.pt")
        if cfg.save_interval_updates and updates % cfg.save_interval_updates == 0:
            names.append(f"checkpoint_{epoch}_{updates}.pt")
        if is_best:
            names.append(BEST)
        if score is not None and cfg.keep_best_checkpoints > 0:
            kept = self._scored()[: cfg.keep_best_checkpoints]
            if len(kept) < cfg.keep_best_checkpoints or self._rank(score) < kept[-1][0]:
                metric = re.sub(r"[^\w@-]", "-", cfg.best_checkpoint_metric)
                names.append(f"checkpoint.best_{metric}_{score:.4f}_{updates}.pt")
        return names

    def save(self, checkpoint: Checkpoint, names: Sequence[str], epoch: int) -> None:
        """checkpoint_last.pt is written last: whatever it remembers having saved is then on disk."""
        names = [*names] if self._cfg.no_last_checkpoints else [*names, LAST]
        for stale in self.path.glob(f".checkpoint*{PARTIAL_SUFFIX}"):  # left by a kill
            stale.unlink()
        for name in names:
            try:
                self._write(checkpoint, name, copy_of=None if name == names[0] else names[0])
            except (OSError, RuntimeError) as error:  # torch turns a full disk into a RuntimeError
                raise self.cannot_write(self.path / name, error) from error
        for path in self._expired(checkpoint.updates, epoch):
            path.unlink()
        self._remove_unused_shards()

    @staticmethod
    def cannot_write(path: Path, error: BaseException) -> RunError:
        cause = error if isinstance(error, OSError) else error.__context__
        return RunError(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or error}. The earlier checkpoints are intact: "
            "make room, then run the same command to resume."
        )

    def _remove_unused_shards(self) -> None:
        """Any file in the folder may point at some, also one that the user has copied to keep it."""
        if folders := list((self.path / SHARDS).glob("*-*")):
            used = {shards_named_in(path) for path in self.path.iterdir() if path.is_file()}
            for folder in (folder for folder in folders if folder.name not in used):
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, checkpoint: Checkpoint, name: str, copy_of: str | None) -> None:
        with atomic_write(self.path / name) as stream:
            if copy_of:
                with (self.path / copy_of).open("rb") as source:
                    shutil.copyfileobj(source, stream, 1 << 20)
            else:
                checkpoint.write(stream)
            if name == LAST:
                stream.flush()
                self._keep_previous()

    def _keep_previous(self) -> None:
        last, previous = self.path / LAST, self.path / PREVIOUS
        if last.exists() and self._last_is_whole:
            previous.unlink(missing_ok=True)
            try:
                os.link(last, previous)
            except OSError:  # a file system without links
                last.replace(previous)
        self._last_is_whole = True

    def _expired(self, updates: int, epoch: int) -> list[Path]:
        cfg, expired = self._cfg, []
        if cfg.keep_last_epochs > 0:
            expired += [path for _, path in self._numbered(_EPOCH, epoch)[cfg.keep_last_epochs :]]
        if cfg.keep_interval_updates > 0:
            every = cfg.keep_interval_updates_pattern
            rotating = [path for n, path in self._numbered(_UPDATE, updates) if every < 1 or n % every]
            expired += rotating[cfg.keep_interval_updates :]
        if cfg.keep_best_checkpoints > 0:
            expired += [path for _, path in self._scored()[cfg.keep_best_checkpoints :]]
        return expired

    def _numbered(self, kind: re.Pattern[str], now: int) -> list[tuple[int, Path]]:
        """Newest first. Files from beyond `now`, which a rewound run has left, are not ours to remove."""
        found = [(int(match[1]), path) for path in self.path.iterdir() if (match := kind.fullmatch(path.name))]
        return sorted((entry for entry in found if entry[0] <= now), reverse=True)

    def _scored(self) -> list[tuple[float, Path]]:
        """Best first."""
        matches = [(_SCORED.fullmatch(path.name), path) for path in self.path.iterdir()]
        return sorted((self._rank(float(match[2])), path) for match, path in matches if match)

    def _rank(self, score: float) -> float:
        return -score if self._cfg.maximize_best_checkpoint_metric else score
