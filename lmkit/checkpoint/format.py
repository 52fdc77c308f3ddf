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
    """The file was a checkpoint, as far as one can tell, and is no longer whole."""


class ForeignCheckpoint(UserError):
    """The file is whole, and something other than lmkit wrote it."""


@dataclasses.dataclass
class Checkpoint:
    """A model with its config and tokenizer, and perhaps the state of its training."""

    source: str  # for messages
    config: dict[str, dict[str, Any]]  # as `Config.to_dict` gives it
    model: dict[str, Tensor]
    dictionary: Dictionary
    tokenizer_name: str
    tokenizer_files: dict[str, bytes]
    assets: dict[str, bytes] = dataclasses.field(default_factory=dict)
    criterion: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # empty if it cannot be resumed
    knows_symbols: bool = True  # False if it came without a dictionary, so that at most its size is known
    shards: Shards | None = None  # where the weights and the optimizer's tensors are, if not in the file
    heads: Heads | None = None  # the model's heads; None if they must be told from the names of the weights

    @property
    def updates(self) -> int:
        return int(self.training.get("progress", {}).get("updates", 0))

    def name(self, section: str) -> str | None:
        """The registered name of its task, model, criterion or optimizer."""
        return self.config.get(section, {}).get("_name")

    def settings(self, section: str, *only: str) -> list[Setting]:
        """A section of its config, or only some options of it, for another command to inherit."""
        return [
            Setting(f"{section}.{name}", value, f"{self.source}: {section}.{name}", optional=True)
            for name, value in self.config.get(section, {}).items()
            if name in only or not only
        ]

    def tokenizer(self) -> Tokenizer:
        dictionary = Dictionary.from_state_dict(self.dictionary.state_dict())  # a task may add to it
        return restore_tokenizer(self.tokenizer_name, dictionary, self.tokenizer_files)

    def without_tensors(self) -> tuple[Self, dict[str, Tensor]]:
        """For shards: a copy of what is small, and the rest by name."""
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
        """From shards, a parameter's state is read only in the slice of the tensor that `like` gives for it."""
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
            "heads": self.heads and dataclasses.asdict(self.heads),
            "shards": self.shards and {"folder": self.shards.folder.name, "checksums": self.shards.checksums},
        }
        torch.save(_on_host(content, "checkpoint", {}), stream)

    @classmethod
    def read(cls, path: Path, verified: bool = False) -> Self:
        """Check the file, unless another rank has, and map it: its tensors take memory only as they are used."""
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
    """Compare every record with its checksum, which `torch.load` does not."""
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


def _on_host(value: Any, where: str, moved: dict[Any, Tensor]) -> Any:
    """A copy that any machine can load safely. Tied weights stay one tensor."""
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
