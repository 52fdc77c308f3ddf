"""Writing a model in another format: staged, checked against the original, and only then put in place."""

import tempfile
from pathlib import Path

from lmkit.errors import UserError
from lmkit.interop.base import MODEL_FILE
from lmkit.interop.comparison import compare_read_back
from lmkit.registry import CONVERTERS
from lmkit.training.loaded import LoadedModel


def export(loaded: LoadedModel, destination: Path, kind: str, overwrite: bool = False) -> None:
    """`destination` is a folder, or for a format that is one file, a name that ends in .pt."""
    converter = CONVERTERS[kind].target
    is_file = destination.suffix == ".pt"
    folder = destination.parent if is_file else destination
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=destination.parent) as name:
            staging = Path(name)
            converter.write(loaded, staging)
            result = staging / MODEL_FILE if (staging / MODEL_FILE).exists() else staging
            if is_file and result == staging:
                raise UserError(f"--to {kind} writes a folder, and {destination} is named like a file. Drop the .pt.")
            moves = {
                file: destination if is_file and file == result else folder / file.name for file in staging.iterdir()
            }
            taken = [new for old, new in moves.items() if new.exists() and (old == result or not _same(old, new))]
            if taken and not overwrite:
                raise UserError(f"{taken[0]} exists. Choose another destination, or add --overwrite.")
            if converter.recognises(str(result)):
                compare_read_back(loaded, LoadedModel.of(converter.read(str(result), None)))
            folder.mkdir(exist_ok=True)
            for old, new in moves.items():
                old.replace(new)
    except OSError as error:
        raise UserError(f"Cannot write {destination}: {error.strerror or error}.") from None


def _same(first: Path, second: Path) -> bool:
    return first.stat().st_size == second.stat().st_size < 1 << 26 and first.read_bytes() == second.read_bytes()
