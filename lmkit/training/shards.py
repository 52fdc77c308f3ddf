"""The tensors of a sharded checkpoint: a `torch.distributed.checkpoint` folder, with a checksum for each file."""

import contextlib
import dataclasses
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.errors import UserError
from lmkit.training.distributed.group import Group

SHARDS = "shards"  # the sub-folder of a save folder
_METADATA = ".metadata"
_IN_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.(\w*Metadata\w*|TensorProperties|StorageMeta|_MEM_FORMAT_ENCODING)"
    r"|filesystem\._StorageInfo)|torch\.(Size|b?float\d+|u?int\d+|bool|serialization\._get_layout)"
    r"|pathlib(\._local)?\.PosixPath"
)


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would unpickle anything."""

    def find_class(self, module: str, name: str) -> Any:
        if not _IN_METADATA.fullmatch(f"{module}.{name}") or "." in name:
            raise UserError(f"The shards' {_METADATA} names the Python object {module}.{name}, which is not loaded.")
        return super().find_class(module, name)


@dataclasses.dataclass
class Shards:
    folder: Path
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)

    def start_writing(self, tensors: Mapping[str, Tensor], group: Group) -> "Future[Any]":
        """On all ranks. It returns as soon as it has a copy of this rank's slices."""
        from torch.distributed import checkpoint as dcp

        future: Any = dcp.async_save(dict(tensors), checkpoint_id=str(self.folder), process_group=group.channel)
        return future

    def take_checksums(self, group: Group) -> None:
        """On all ranks, after the writing."""
        own = [*self.folder.glob(f"__{group.rank}_*"), *[self.folder / _METADATA] * group.is_first]
        for found in group.gather({path.name: _checksum(path) for path in own}):
            self.checksums |= found

    def damaged_file(self) -> Path | None:
        paths = {self.folder / Path(name).name: checksum for name, checksum in self.checksums.items()}
        return next((path for path in paths if not path.is_file() or _checksum(path) != paths[path]), None)

    def read(
        self, prefix: str, like: Callable[[str, torch.Size], Tensor | None] = lambda *_: None
    ) -> dict[str, Tensor]:
        """The tensors whose names start so. One for which `like` gives a sharded tensor is read only in that slice."""
        from torch.distributed import checkpoint as dcp

        with (self.folder / _METADATA).open("rb") as stream:
            metadata = _MetadataUnpickler(stream).load()
        tensors = {}
        for name, stored in metadata.state_dict_metadata.items():
            if name.startswith(prefix):
                model, kind = like(name.removeprefix(prefix), stored.size), stored.properties.dtype
                tensors[name] = (
                    torch.empty(stored.size, dtype=kind) if model is None else torch.empty_like(model, dtype=kind)
                )
        reader: Any = dcp.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: metadata
        with warnings.catch_warnings(action="ignore"):  # that each process reads for itself
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def remove_shards(folder: Path) -> None:
    """Remove the files that torch wrote into a folder of shards, and the folder unless it holds anything else."""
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
