"""Importing and exporting models in other toolkits' formats. Each format is a registered `Converter`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.ownership import note_input
from lmkit.plugins import import_installed
from lmkit.registry import CONVERTERS

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint

_BUILT_IN = ("huggingface", "peft", "lmkit", "fairseq")  # the formats, in the order in which they are tried
_IN_A_FOLDER = ("model.pt", "checkpoint_best.pt", "checkpoint_last.pt")
_MODEL_FILES = ("*.safetensors", "*.bin", "*.model", "*.jinja", "*config.json", "*index.json", "tokenizer*", "vocab.*")


def open_model(source: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> "Checkpoint":
    """Return the checkpoint that a command's MODEL argument names, whatever its format. LoRA is merged into it.

    Args:
        source: A checkpoint of lmkit or fairseq, a save folder, a Hugging Face or peft folder, or `hf:NAME`.
        data: The data folder with the model's dictionary, for a format that does not include one.
    """
    from lmkit.checkpoint.merging import merged

    import_installed()
    name = os.path.expanduser(source)  # noqa: PTH111
    from_plugins = [kind for kind in CONVERTERS.names() if kind not in _BUILT_IN]
    for kind in [*from_plugins, *_BUILT_IN]:
        if CONVERTERS[kind].target.recognises(name):
            _note_files(Path(name))
            checkpoint: Checkpoint = CONVERTERS[kind].target.read(name, data and os.fspath(data))
            _refuse_code_in(checkpoint)
            return merged(checkpoint)
    if found := checkpoint_file(name):
        if found.name != "model.pt":
            notice(f"Using {found}.")
        return open_model(found, data)
    if Path(name).is_dir():
        raise UserError(
            f"The folder {name} holds no model: it has no config.json, and none of {', '.join(_IN_A_FOLDER)}."
        )
    raise UserError(f"The model {name} does not exist. Check its path, or write hf:NAME for one on the hub.")


def checkpoint_file(source: str | os.PathLike[str]) -> Path | None:
    """Return the file that `source` is, or the checkpoint in the folder that it is, or None."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    return next((file for file in (path, *(path / name for name in _IN_A_FOLDER)) if file.is_file()), None)


def _refuse_code_in(checkpoint: "Checkpoint") -> None:
    """Raise a `UserError` if the checkpoint is for the real fairseq, which would run one of its options as code."""
    from lmkit.interop.fairseq.expressions import refuse_code
    from lmkit.interop.fairseq.real_parts import has_real_parts, saved_args

    if has_real_parts(checkpoint):
        refuse_code([checkpoint.config, saved_args(checkpoint)], checkpoint.source)


def _note_files(model: Path) -> None:
    """Protect a model from being overwritten by this command: its file, or the weights and configs in its folder."""
    if not model.is_dir():
        note_input(model)
    for pattern in _MODEL_FILES:
        for file in model.glob(pattern):
            note_input(file)
