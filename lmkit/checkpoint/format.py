"""The checkpoint file: plain dicts, lists and tensors, which `torch.load(weights_only=True)` opens."""

import copy
import dataclasses
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import torch
from torch import Tensor

from lmkit.checkpoint import provenance
from lmkit.checkpoint.shards import SHARDS, Shards
from lmkit.config.settings import Setting
from lmkit.data.dictionary import Dictionary
from lmkit.data.tokenizers import Tokenizer, restore_tokenizer
from lmkit.errors import UserError
from lmkit.models.heads import Heads
from lmkit.version import VERSION

FORMAT_VERSION = 1
_ZIP_MAGIC = b"PK\x03\x04"


class DamagedCheckpoint(UserError):
    """Raised for a file that seems to be a checkpoint, but is corrupted or cut short."""


class ForeignCheckpoint(UserError):
    """Raised for an intact file that lmkit did not write."""


@dataclasses.dataclass
class Checkpoint:
    """A model's weights with its config and tokenizer, and optionally the state needed to resume its training.

    Attributes:
        source: The path or name that it was read from, for messages.
        config: The run's options, by section. The key `_name` of a section names its task, model or other part.
        model: The model's state dict.
        dictionary: The vocabulary.
        tokenizer_name: The registered name of the tokenizer.
        tokenizer_files: The tokenizer's files, by file name.
        assets: The task's files, such as the names of its labels, by file name.
        criterion: The criterion's state dict.
        training: The optimizer's state, the position in the data and so on. It is empty if the run cannot be resumed.
        knows_symbols: False if the model came without a dictionary, so that at most the vocabulary's size is real.
        shards: For a sharded checkpoint, the folder that holds the tensors of the model and the optimizer.
        heads: The model's output heads, or None if they must be inferred from the names of the weights.
        plugin_sections: The sections, such as "task", whose part came from a plugin. With None, the registries decide.
        plugin_layers: The names of a plugin's classes in the model's blocks, which the weights alone may not reveal.
        unmerged: If LoRA adapters have been merged into `model`, the checkpoint as it was saved. It is never written.
    """

    source: str
    config: dict[str, dict[str, Any]]
    model: dict[str, Tensor]
    dictionary: Dictionary
    tokenizer_name: str
    tokenizer_files: dict[str, bytes]
    assets: dict[str, bytes] = dataclasses.field(default_factory=dict)
    criterion: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    knows_symbols: bool = True
    shards: Shards | None = None
    heads: Heads | None = None
    plugin_sections: list[str] | None = None
    plugin_layers: list[str] = dataclasses.field(default_factory=list)
    unmerged: "Checkpoint | None" = None

    @property
    def updates(self) -> int:
        """The number of updates that the model has been trained for, or 0 if that is unknown."""
        return int(self.training.get("progress", {}).get("updates", 0))

    def name(self, section: str) -> str | None:
        """Return the name of the run's task, model or other component, or None. `section` is "task", "model", etc."""
        return self.config.get(section, {}).get("_name")

    def settings(self, section: str, *only: str) -> list[Setting]:
        """Return the saved option values of a config section, such as "model". `only` limits them to these names."""
        how: dict[str, Any] = {"optional": True, "for_built_in": section not in provenance.plugin_sections(self)}
        return [
            Setting(f"{section}.{name}", value, f"{self.source}: {section}.{name}", **how)
            for name, value in self.config.get(section, {}).items()
            if name in only or not only
        ]

    def tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer, with its own copy of the dictionary."""
        provenance.require_same_provider(self, "tokenizer")
        dictionary = Dictionary.from_state_dict(self.dictionary.state_dict())  # a task may add to it
        return restore_tokenizer(self.tokenizer_name, dictionary, self.tokenizer_files)

    def without_tensors(self) -> tuple[Self, dict[str, Tensor]]:
        """Split the checkpoint for sharded saving. Returns a copy without the large tensors, and those by name."""
        tensors = {f"{part}.{name}": t for part in ("model", "criterion") for name, t in getattr(self, part).items()}
        training = dict(self.training)
        if optimizer := training.get("optimizer"):
            small: dict[int, dict[str, Any]] = {index: {} for index in optimizer["state"]}
            for index, state in optimizer["state"].items():
                tensors |= {f"optimizer.{index}.{key}": t for key, t in state.items() if isinstance(t, Tensor)}
                small[index] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
            training["optimizer"] = optimizer | {"state": small}
        return dataclasses.replace(self, model={}, criterion={}, training=copy.deepcopy(training)), tensors

    def optimizer_state(self, like: Callable[[int, torch.Size], Tensor | None]) -> dict[str, Any] | None:
        """Return the optimizer's state dict, or None if it was not saved.

        Args:
            like: For a sharded checkpoint. Given a parameter's index and a state tensor's full size, it returns a
                tensor with the wanted sharding, so that only this rank's slice is read, or None to read it all.
        """
        saved = self.training["optimizer"]
        if not saved or not self.shards:
            return saved
        state = {index: dict(small) for index, small in saved["state"].items()}
        for name, tensor in self.shards.read(
            "optimizer.", lambda n, size: like(int(n.partition(".")[0]), size)
        ).items():
            index, _, key = name.partition(".")
            state[int(index)][key] = tensor
        return dict(saved, state=state)

    def write(self, stream: BinaryIO) -> None:
        """Write the checkpoint into an open binary file."""
        content = {
            "format_version": FORMAT_VERSION,
            "lmkit_version": VERSION,
            "torch_version": str(torch.__version__),
            "config": self.config,
            "model": self.model,
            "criterion": self.criterion,
            "dictionary": self.dictionary.state_dict(),
            "tokenizer": {"name": self.tokenizer_name, "files": _as_tensors(self.tokenizer_files)},
            "assets": _as_tensors(self.assets),
            "training": self.training,
            "knows_symbols": self.knows_symbols,
            "plugin_sections": provenance.plugin_sections(self),
            "plugin_layers": self.plugin_layers,
            "heads": self.heads and dataclasses.asdict(self.heads),
            "shards": self.shards and {"folder": self.shards.folder.name, "checksums": self.shards.checksums},
        }
        torch.save(_on_host(content, "checkpoint", {}), stream)

    @classmethod
    def read(cls, path: str | Path, verified: bool = False) -> Self:
        """Read a checkpoint that lmkit has written. It is memory-mapped, so tensors take memory only when used.

        Args:
            path: The .pt file.
            verified: Whether to skip the checksums, because another rank has checked them.
        """
        path = Path(path)
        if not verified:
            verify(path)
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            content = None
        if not isinstance(content, dict) or "lmkit_version" not in content:
            raise ForeignCheckpoint(f"{path} is not a checkpoint that lmkit wrote.")
        try:
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} is from the newer lmkit {content['lmkit_version']}. Upgrade lmkit.")
            shards = _shards_of(content, path, verified)
            return cls(
                str(path),
                {section: dict(options) for section, options in content["config"].items()},
                shards.weights("model.") if shards else dict(content["model"]),
                Dictionary.from_state_dict(content["dictionary"]),
                content["tokenizer"]["name"],
                _as_bytes(content["tokenizer"]["files"]),
                _as_bytes(content["assets"]),
                shards.read("criterion.") if shards else dict(content["criterion"]),
                dict(content.get("training") or {}),
                content.get("knows_symbols", True),
                shards,
                Heads(**content["heads"]) if content.get("heads") else None,
                provenance.stored_plugin_sections(content),
                list(content.get("plugin_layers", [])),
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{path} is incomplete ({error!r}). Use an unedited copy.") from None


def _shards_of(content: Mapping[str, Any], path: Path, verified: bool) -> Shards | None:
    if not (named := content.get("shards")):
        return None
    shards = Shards(path.resolve().parent / SHARDS / Path(named["folder"]).name, dict(named["checksums"]))
    if not verified and (damaged := shards.damaged_file()):
        raise DamagedCheckpoint(
            f"{path} keeps its weights in {damaged}, which is damaged or missing. Copy the folder with it, or "
            "first make one file of both with lmkit-convert --to lmkit."
        )
    return shards


def verify(path: Path) -> None:
    """Check every entry of the file's zip archive against its checksum, which `torch.load` does not do."""
    try:
        with path.open("rb") as stream:
            head = stream.read(len(_ZIP_MAGIC))
            if head.startswith(b"\x80"):  # a bare pickle
                raise ForeignCheckpoint(f"{path} is not a checkpoint that lmkit wrote.")
            with zipfile.ZipFile(stream) as archive:
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise ForeignCheckpoint(f"{path} is a compressed archive, not a checkpoint. Unpack it.")
                if archive.testzip():
                    raise zipfile.BadZipFile("a checksum is wrong")
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError) as error:
        raise DamagedCheckpoint(
            f"{path} is damaged, cut short or no checkpoint ({error}). Use another, or copy it again."
        ) from None
    except OSError as error:
        hint = " Name a .pt file in it." if path.is_dir() else ""
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}.{hint}") from None


def _as_tensors(files: Mapping[str, bytes]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.frombuffer(content, np.uint8).copy()) for name, content in files.items()}


def _as_bytes(files: Mapping[str, Tensor]) -> dict[str, bytes]:
    return {name: content.numpy().tobytes() for name, content in files.items()}


def is_plain(value: Any) -> bool:
    """Return whether a checkpoint can hold the value: it is made of tensors, numbers, strings, lists and dicts."""
    try:
        _on_host(value, "", {})
    except UserError:
        return False
    return True


def _on_host(value: Any, where: str, moved: dict[Any, Tensor]) -> Any:
    """Return a copy of `value` made of plain data and CPU tensors. Tied weights stay one tensor, through `moved`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        key = (value.data_ptr(), value.shape, value.stride(), value.dtype)
        return moved[key] if key in moved else moved.setdefault(key, value.detach().cpu())
    if isinstance(value, Mapping):
        return {key: _on_host(item, f"{where}.{key}", moved) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_on_host(item, where, moved) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    raise UserError(f"{where} is a {type(value).__name__}. Saved state may hold only tensors and plain data.")
