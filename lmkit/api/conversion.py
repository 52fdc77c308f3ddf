"""`lmkit.convert`, and the work of `lmkit-convert`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest, refuse_loaded_model
from lmkit.api.request import Outcome
from lmkit.config.resolve import Schema, resolve
from lmkit.config.schema import PluginConfig
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.ownership import output_path
from lmkit.plugins import import_installed
from lmkit.registry import CONVERTERS


@dataclasses.dataclass
class _Options(PluginConfig):
    """The keyword arguments of `lmkit.convert`, which documents them."""

    to: str = ""
    data: str | None = None
    overwrite: bool = False


def convert(model: str | os.PathLike[str], destination: str | os.PathLike[str], **options: Any) -> Path:
    """Write a model and its tokenizer in another format, check it against the original, and return its path.

    Args:
        model: A checkpoint of lmkit or fairseq, a Hugging Face folder, or "hf:NAME" for a model on the hub.
        destination: The folder to write. For lmkit's and fairseq's formats, it may also be a file that ends in ".pt".
        **options: `to` is the format, and is required: "huggingface", "fairseq", "lmkit" or a plugin's. `overwrite`
            replaces files that the destination already has. `data` is the folder with the dict.txt of a fairseq
            checkpoint, and `user_dir` a plugin or a list of plugins.

    Raises:
        UserError: An option is wrong, or the format cannot hold this model.
    """

    def work() -> Outcome:
        if model is None:
            raise UserError("lmkit.convert: model is None. A run has no best checkpoint unless it validates and saves.")
        refuse_loaded_model("lmkit.convert: model", model)
        schema = Schema({"convert": _Options}, {})
        cfg = resolve(schema, KeywordRequest("convert", options).settings(schema)).sections["convert"]
        written = run_conversion(os.fspath(model), os.fspath(destination), cfg.to, cfg.data, cfg.overwrite)
        return Outcome(value=str(written))

    return Path(call_isolated(work))


def run_conversion(model: str, destination: str, to: str, data: str | None, overwrite: bool) -> Path:
    """Convert the model as `lmkit.convert` describes, and return the destination's path."""
    path = output_path(destination, "DEST")
    import_installed()
    if not to:
        raise UserError(f"--to is required. It takes: {', '.join(CONVERTERS.names())}.")
    converter = CONVERTERS["huggingface" if to == "hf" else to].name
    from lmkit.interop import open_model
    from lmkit.interop.export import export
    from lmkit.training.loaded import LoadedModel

    export(LoadedModel.of(open_model(model, data)), path, converter, overwrite)
    notice(f"Wrote {destination}.")
    return path
