"""Saving checkpoints in a run with one or many ranks."""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.save_folder import SaveFolder
from lmkit.checkpoint.shards import SHARDS, Shards
from lmkit.distributed.group import Group


class Saver:
    """Saves a run's checkpoints. Rank 0 writes a whole model; for a sharded model, every rank writes in a thread."""

    def __init__(self, folder: SaveFolder, group: Group, sharded: bool) -> None:
        self.folder, self._group, self._sharded = folder, group, sharded
        self._background = group.for_another_thread() if sharded else group
        self._pending: Future[None] | None = None

    def save(self, make: Callable[[], Checkpoint], names: Sequence[str], epoch: int) -> None:
        """Save the checkpoint that `make` returns under the file `names`. Every rank must call this."""
        if not self._sharded:
            if self._group.is_first:
                self.folder.save(make(), names, epoch)
            return
        self.wait()
        checkpoint = make()
        name = self._group.from_first(lambda: f"{checkpoint.updates}-{secrets.token_hex(4)}")
        if self._group.is_first:
            self.folder.claim_shards(name)
        shards = Shards(self.folder.path / SHARDS / name)
        rest, tensors = checkpoint.without_tensors()
        written = shards.start_writing(tensors, self._background)
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(self._finish, written, dataclasses.replace(rest, shards=shards), names, epoch)
        thread.shutdown(wait=False)

    def wait(self, only_if_done: bool = False) -> None:
        """Wait for the background save, and raise its error if it failed. With `only_if_done`, never block."""
        if self._pending and (self._pending.done() or not only_if_done):
            pending, self._pending = self._pending, None
            pending.result()

    def _finish(self, written: "Future[Any]", checkpoint: Checkpoint, names: Sequence[str], epoch: int) -> None:
        """Wait until all shards are written, and only then write the .pt files that refer to them."""
        assert checkpoint.shards is not None
        if error := written.exception():
            cause = next((found for found, _ in getattr(error, "failures", {}).values()), None)
            if cause is None:
                raise error
            raise self.folder.cannot_write(checkpoint.shards.folder, cause) from None
        checkpoint.shards.take_checksums(self._background)
        if self._group.is_first:
            self.folder.save(checkpoint, names, epoch)
