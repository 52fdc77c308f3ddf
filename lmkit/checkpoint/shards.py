"""The tensors of a sharded checkpoint: a `torch.distributed.checkpoint` folder, with a checksum for each file."""

import contextlib
import contextvars
import dataclasses
import functools
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from lmkit.distributed.group import Group
from lmkit.errors import UserError
from lmkit.modules.deferred import deferred_read

SHARDS = "shards"  # the name of the sub-folder of a save folder that holds them
_METADATA = ".metadata"
_LARGEST_HOST_COPY = 1 << 28  # the most bytes that a rank copies in host memory to write them in the background
_defers_reads = contextvars.ContextVar("defers_reads", default=False)
# The classes that torch's metadata file may name.
_IN_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.(\w*Metadata\w*|TensorProperties|StorageMeta|_MEM_FORMAT_ENCODING)"
    r"|filesystem\._StorageInfo)|torch\.(Size|b?float\d+|u?int\d+|bool|serialization\._get_layout)"
    r"|pathlib(\._local)?\.PosixPath"
)


class _MetadataUnpickler(pickle.Unpickler):
    """Reads the shards' metadata file, and refuses any class that torch does not put there."""

    def find_class(self, module: str, name: str) -> Any:
        if not _IN_METADATA.fullmatch(f"{module}.{name}") or "." in name:
            raise UserError(f"The shards' {_METADATA} names the Python object {module}.{name}, which is not loaded.")
        return super().find_class(module, name)


@dataclasses.dataclass
class Shards:
    """The folder in which the ranks of a `fully_sharded` run each save their slices of the tensors.

    Attributes:
        folder: The path of the folder.
        checksums: The CRC-32 of each file, by its name.
    """

    folder: Path
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)

    def start_writing(self, tensors: Mapping[str, Tensor], group: Group) -> "Future[Any]":
        """Start writing this rank's slices, and return a future that ends with the write. Every rank must call it.

        The slices are copied and written in the background. Large slices that are already in host memory are
        written before the method returns, since a copy would double the memory.
        """
        from torch.distributed import checkpoint as dcp

        # Copying ahead would open a CUDA context on GPU 0 from every rank.
        options: Any = {"storage_writer": dcp.FileSystemWriter(self.folder, per_thread_copy_ahead=0)}
        on_host = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values() if tensor.is_cpu)
        if on_host <= group.size * _LARGEST_HOST_COPY:
            return cast("Future[Any]", dcp.async_save(dict(tensors), process_group=group.channel, **options))
        written: Future[Any] = Future()
        try:
            written.set_result(dcp.save(dict(tensors), process_group=group.channel, **options))
        except dcp.CheckpointException as error:
            written.set_exception(error)
        return written

    def take_checksums(self, group: Group) -> None:
        """Fill `checksums` after the write. Every rank must call it, and each reads its own files."""
        own = list(self.folder.glob(f"__{group.rank}_*"))
        if group.is_first:
            own.append(self.folder / _METADATA)
        for found in group.gather({path.name: _checksum(path) for path in own}):
            self.checksums |= found

    def damaged_file(self) -> Path | None:
        """Return the first file that is missing or has a wrong checksum, or None if all are whole."""
        paths = {self.folder / Path(name).name: checksum for name, checksum in self.checksums.items()}
        return next((path for path in paths if not path.is_file() or _checksum(path) != paths[path]), None)

    def weights(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, under their names without it.

        Inside `deferring_reads`, each tensor is read from disk only when it is used.
        """
        if not _defers_reads.get():
            return self.read(prefix)
        return {
            name.removeprefix(prefix): deferred_read(
                functools.partial(self._read_one, name), stored.size, stored.properties.dtype
            )
            for name, stored in self._metadata.state_dict_metadata.items()
            if name.startswith(prefix)
        }

    def read(
        self, prefix: str, like: Callable[[str, torch.Size], Tensor | None] = lambda *_: None
    ) -> dict[str, Tensor]:
        """Read the tensors whose names start with `prefix`, and return them under their names without it.

        `like(name, shape)` may return a sharded tensor. Then only this rank's slice of that tensor is read.
        """
        tensors = {
            name: self._empty(name, like(name.removeprefix(prefix), stored.size))
            for name, stored in self._metadata.state_dict_metadata.items()
            if name.startswith(prefix)
        }
        self._read_into(tensors)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    @functools.cached_property
    def _metadata(self) -> Any:
        with (self.folder / _METADATA).open("rb") as stream:
            return _MetadataUnpickler(stream).load()

    def _read_one(self, name: str, like: Tensor | None) -> Tensor:
        tensors = {name: self._empty(name, like)}
        self._read_into(tensors)
        return tensors[name]

    def _empty(self, name: str, like: Tensor | None) -> Tensor:
        stored = self._metadata.state_dict_metadata[name]
        dtype = stored.properties.dtype
        return torch.empty(stored.size, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)

    def _read_into(self, tensors: dict[str, Tensor]) -> None:
        from torch.distributed import checkpoint as dcp

        reader: Any = dcp.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: self._metadata
        with warnings.catch_warnings(action="ignore"):  # torch warns that each process reads on its own
            dcp.load(tensors, storage_reader=reader, no_dist=True)


@contextlib.contextmanager
def deferring_reads() -> Iterator[None]:
    """Inside the `with` block, read sharded weights only when they are used, so that no rank reads them all."""
    token = _defers_reads.set(True)
    try:
        yield
    finally:
        _defers_reads.reset(token)


def remove_shards(folder: Path) -> None:
    """Remove the files that torch wrote into a folder of shards, and then the folder if it is empty."""
    for path in folder.glob("*"):
        if re.fullmatch(r"__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?", path.name):
            path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
