"""Exporting a model: it is written to a temporary folder, checked against the original, and then moved in place."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from lmkit.checkpoint.format import Checkpoint
from lmkit.errors import RunError, UserError
from lmkit.interop.base import MODEL_FILE
from lmkit.interop.comparison import compare_read_back
from lmkit.interop.fairseq.real_parts import with_updates_kept
from lmkit.interop.fairseq.safe_pickle import load_fairseq_file
from lmkit.interop.fairseq.writing import write_real_checkpoint
from lmkit.interop.huggingface.model_card import CARD, is_unedited_card, write_card
from lmkit.interop.native import write_model_file
from lmkit.messages import warn
from lmkit.ownership import refuse_input
from lmkit.registry import CONVERTERS
from lmkit.training.loaded import LoadedModel

_WITH_CARD = ("huggingface", "peft")  # the formats whose folders get a model card
# A folder that has one of these files is opened with it, so one that is left from another model changes this one.
_OPENED_WITH_MODEL = (
    *("config.json", "generation_config.json", "adapter_config.json", "head_config.json", "modules.json"),
    *("chat_template.jinja", "added_tokens.json", "special_tokens_map.json", "tokenizer.json"),
)


def export(loaded: LoadedModel, destination: Path, kind: str, overwrite: bool = False) -> None:
    """Write a model in another format. Nothing is written unless the result behaves like the original.

    Args:
        loaded: The model.
        destination: A folder or, for a format that is a single file, a path that ends in `.pt`.
        kind: The registered name of the format, such as "huggingface".
        overwrite: Whether to replace existing files.
    """
    converter = CONVERTERS[kind].target
    card = destination / CARD
    has_card = kind in _WITH_CARD and CONVERTERS.is_built_in(kind)
    keeps_readme = has_card and os.path.lexists(card) and not is_unedited_card(card)
    left_over: list[str] = []

    def write(folder: Path) -> None:
        converter.write(loaded, folder)
        if has_card:
            left_over.extend(_left_over(destination, folder))
        if keeps_readme:
            (folder / CARD).unlink(missing_ok=True)  # in case a library has written one
        elif has_card:
            write_card(loaded, folder)

    def check(result: Path) -> None:
        if converter.recognises(str(result)):
            compare_read_back(loaded, converter.read(str(result), None))

    _stage(write, check, destination, kind, overwrite)
    if left_over:
        warn(
            f"{destination} also has {', '.join(left_over)}, which this export has not written. Such a file changes "
            "how the model is opened. Remove any that is left from another model, or export into an empty folder."
        )
    if keeps_readme:
        warn(
            f"{card} stays as it is, since lmkit did not write it or it has been edited. It may describe another "
            "model. To get this model's card, move it away and export again with --overwrite."
        )


def _left_over(destination: Path, export: Path) -> list[str]:
    """Return the names of the files in `destination` that would be opened with the model in the folder `export`."""
    return [name for name in _OPENED_WITH_MODEL if (destination / name).exists() and not (export / name).exists()]


def export_real_parts(checkpoint: Checkpoint, data: str | None, destination: Path, kind: str, overwrite: bool) -> None:
    """Write a checkpoint of the real fairseq's classes as "fairseq" or "lmkit", which needs no fairseq and no plugin.

    The weights keep their names, and are read back and compared. `data` is the folder with the dictionaries, if the
    user has named one. The other arguments are those of `export`.
    """

    def write(folder: Path) -> None:
        if kind == "fairseq":
            write_real_checkpoint(checkpoint, data, folder)
        else:
            write_model_file(with_updates_kept(checkpoint), folder)

    def check(result: Path) -> None:
        written = load_fairseq_file(result)["model"] if kind == "fairseq" else Checkpoint.read(result).model
        for name, weight in checkpoint.model.items():
            if torch.is_tensor(weight) and not torch.allclose(written[name], weight, rtol=0, atol=0, equal_nan=True):
                raise RunError(f"The weight {name} was read back with other values, so {destination} is not written.")

    _stage(write, check, destination, kind, overwrite)


def _stage(
    write: Callable[[Path], None], check: Callable[[Path], None], destination: Path, kind: str, overwrite: bool
) -> None:
    """Call `write` with a temporary folder, and `check` with the model in it. Then move the files in place."""
    is_file = destination.suffix == ".pt"
    folder = destination.parent if is_file else destination
    try:
        nearby = folder if folder.is_dir() else destination.parent  # on the same file system, so that files can move
        nearby.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=nearby) as name:
            staging = Path(name)
            _write(write, staging)
            _give_usual_permissions(staging)
            result = staging / MODEL_FILE if (staging / MODEL_FILE).exists() else staging
            if is_file and result == staging:
                raise UserError(f"--to {kind} writes a folder, and {destination} is named like a file. Drop the .pt.")
            files = {old: folder / old.relative_to(staging) for old in staging.rglob("*") if not old.is_dir()}
            moves = {old: destination if is_file and old == result else new for old, new in files.items()}
            # A file that goes with the model, such as dict.txt, may be there already.
            moves = {old: new for old, new in moves.items() if old == result or not _same_content(old, new)}
            for new in moves.values():
                _check_free(new, overwrite)
            check(result)
            for parent in {folder, *(new.parent for new in moves.values())}:
                parent.mkdir(parents=True, exist_ok=True)
            for old, new in moves.items():
                old.replace(new)
    except OSError as error:
        raise UserError(f"Cannot write {destination}: {error.strerror or error}.") from None


def _write(write: Callable[[Path], None], folder: Path) -> None:
    """Write the model, and raise an `OSError` if the disk is full, which libraries report in other ways."""
    try:
        write(folder)
    except UserError as error:
        if isinstance(error.__cause__, OSError) or "os error" in str(error.__cause__):  # safetensors' wording
            raise OSError(str(error.__cause__)) from None
        raise
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        if "inline_container" in str(error):  # torch's archive writer, which does not tell the cause
            raise OSError("the file could not be written to its end. The disk may be full") from None
        raise


def _give_usual_permissions(folder: Path) -> None:
    """Give the folder's files the permissions of any new file. safetensors lets only the owner read its own."""
    example = folder / ".permissions"
    example.touch()
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.stat().st_mode != example.stat().st_mode:
            shutil.copymode(example, path)
    example.unlink()


def _check_free(path: Path, overwrite: bool) -> None:
    """Raise a `UserError` unless the export may create or replace the file at `path`."""
    refuse_input(path, "destination")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} exists and is not a regular file. Choose another destination.")
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists. Choose another destination, or add --overwrite.")


def _same_content(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)
