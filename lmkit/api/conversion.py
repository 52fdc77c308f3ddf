"""`lmkit.convert`, and the work of `lmkit-convert`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest, refuse_loaded_model
from lmkit.api.request import Outcome
from lmkit.config import option
from lmkit.config.resolve import Schema, resolve
from lmkit.config.schema import PluginConfig
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.ownership import output_path
from lmkit.plugins import import_installed
from lmkit.registry import CONVERTERS

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint

_PathLike = str | os.PathLike[str]


@dataclasses.dataclass
class ConvertOptions(PluginConfig):
    """The flags of `lmkit-convert` and the keyword arguments of `lmkit.convert`, which documents them."""

    to: str = ""
    data: str | None = None
    overwrite: bool = False
    average: bool = False
    num_epoch_checkpoints: int | None = option(None, "", min=1)
    num_update_checkpoints: int | None = option(None, "", min=1)
    base_model: str | None = None


SCHEMA = Schema({"convert": ConvertOptions}, {})


def convert(model: _PathLike | Iterable[_PathLike], destination: _PathLike, **options: Any) -> Path:
    """Write a model and its tokenizer in another format, check it against the original, and return its path.

    Args:
        model: A checkpoint of lmkit or fairseq, a Hugging Face folder, or "hf:NAME" for a model on the hub. With
            `average=True`, it is a list of models, whose weights are averaged.
        destination: The folder to write. For lmkit's and fairseq's formats, it may also be a file that ends in ".pt".
        **options: `to` is the format, and is required: "huggingface", "fairseq", "lmkit" or a plugin's. `overwrite`
            replaces files that the destination already has. `data` is the folder with the dict.txt of a fairseq
            checkpoint, and `user_dir` a plugin or a list of plugins. `num_epoch_checkpoints=N` or
            `num_update_checkpoints=N` averages the last N checkpoints of the save folder that `model` names. A LoRA run
            is written merged, or with `to="peft"` as an adapter. That names the Hugging Face model which the run
            started from, or else `base_model`.

    Raises:
        UserError: An option is wrong, or the format cannot hold this model.
    """

    def work() -> Outcome:
        if model is None:
            raise UserError("lmkit.convert: model is None. A run has no best checkpoint unless it validates and saves.")
        refuse_loaded_model("lmkit.convert: model", model)
        models = [model] if isinstance(model, str | os.PathLike) else list(model)
        for each in models:
            refuse_loaded_model("lmkit.convert: an item of model", each)
        if not models or None in models:
            raise UserError(f"lmkit.convert: model is {models}. Give the path of each model to average.")
        cfg = resolve(SCHEMA, KeywordRequest("convert", options).settings(SCHEMA)).sections["convert"]
        written = run_conversion([os.fspath(each) for each in models], os.fspath(destination), cfg)
        return Outcome(value=str(written))

    return Path(call_isolated(work))


def run_conversion(models: Sequence[str], destination: str, options: ConvertOptions) -> Path:
    """Convert the model, or the average of several, as `lmkit.convert` describes. Returns the destination's path."""
    path = output_path(destination, "DEST")
    import_installed()
    if not options.to:
        raise UserError(f"--to is required. It takes: {', '.join(CONVERTERS.names())}.")
    converter = CONVERTERS["huggingface" if options.to == "hf" else options.to].name
    if options.base_model and converter != "peft":
        raise UserError("--base-model names the model that an adapter goes onto. Add --to peft, or drop it.")
    _refuse_model_beside_adapter(path, converter)
    averages = options.average or options.num_epoch_checkpoints or options.num_update_checkpoints
    if len(models) > 1 and not averages:
        raise UserError(f"There are {len(models)} models before DEST. Add --average to average them, or name one.")
    from lmkit.interop import open_model

    if averages:
        models = _models_to_average(models, options)
        _refuse_forgotten_destination(path)
        notice(f"Averaging {len(models)} checkpoints: {', '.join(models)}.")
        checkpoint = _average(models, options.data)
    else:
        checkpoint = open_model(models[0], options.data)
    if options.base_model:
        checkpoint.config = checkpoint.config | {"checkpoint": {"finetune_from_model": options.base_model}}
    _write(checkpoint, path, converter, options)
    notice(f"Wrote {destination}.")
    return path


def _refuse_model_beside_adapter(folder: Path, kind: str) -> None:
    """Raise a `UserError` if the folder would have both. transformers would then add the adapter to the model."""
    other = {"peft": "config.json", "huggingface": "adapter_config.json"}.get(kind)
    if other and (folder / other).exists():
        raise UserError(f"{folder} has {other}, and a model and an adapter cannot share a folder. Choose another DEST.")


def _average(models: Sequence[str], data: str | None) -> "Checkpoint":
    """Return the mean of the models. That of the real fairseq's has the last one's flags and number of updates."""
    from lmkit.checkpoint.averaging import average
    from lmkit.interop import open_model
    from lmkit.interop.fairseq.real_parts import has_real_parts, with_updates_kept

    def open_one(source: str) -> "Checkpoint":
        checkpoint = open_model(source, data)
        if not has_real_parts(checkpoint):
            return checkpoint
        if source != models[-1]:  # the assets hold flags such as --max-update, which may differ
            checkpoint.assets = {}
        return with_updates_kept(checkpoint)

    return average(models, open_one)


def _write(checkpoint: "Checkpoint", path: Path, kind: str, options: ConvertOptions) -> None:
    """Write the checkpoint in the format `kind`. The weights of fairseq's classes keep their names where they can."""
    from lmkit.interop.export import export, export_real_parts
    from lmkit.interop.fairseq.reading import as_native
    from lmkit.interop.fairseq.real_parts import has_real_parts
    from lmkit.interop.fairseq_plugins.exporting import as_real_parts, is_plugins_model
    from lmkit.training.loaded import LoadedModel

    if has_real_parts(checkpoint) and kind in ("fairseq", "lmkit"):
        export_real_parts(checkpoint, options.data, path, kind, options.overwrite)
        return
    loaded = LoadedModel.of(as_native(checkpoint, options.data, f"--to {kind}"))
    if kind == "fairseq" and is_plugins_model(loaded):
        export_real_parts(as_real_parts(loaded), options.data, path, kind, options.overwrite)
    else:
        export(loaded, path, kind, options.overwrite)


def _models_to_average(models: Sequence[str], options: ConvertOptions) -> list[str]:
    """Return the models that the user has named, or the last checkpoints of the save folder that they have named."""
    from lmkit.checkpoint.averaging import last_checkpoints

    by_epoch, by_update = options.num_epoch_checkpoints, options.num_update_checkpoints
    if by_epoch and by_update:
        raise UserError("--num-epoch-checkpoints and --num-update-checkpoints exclude each other. Keep one.")
    if count := by_epoch or by_update:
        if len(models) > 1:
            raise UserError("To average the last checkpoints of a run, name only its save folder and DEST.")
        found = last_checkpoints(Path(models[0]).expanduser(), count, "epoch" if by_epoch else "update")
        return [str(path) for path in found]
    if len(models) == 1:
        raise UserError(
            f"--average needs several models and then DEST, but {models[0]} is the only model. "
            "For a save folder, add --num-epoch-checkpoints N or --num-update-checkpoints N."
        )
    return list(models)


def _refuse_forgotten_destination(path: Path) -> None:
    """Raise a `UserError` if DEST holds a model other than an earlier average, even with `--overwrite`.

    Such a DEST is most likely the last of the models to average.
    """
    from lmkit.checkpoint.averaging import is_average
    from lmkit.checkpoint.format import Checkpoint
    from lmkit.interop.base import MODEL_FILE

    patterns = (MODEL_FILE, "checkpoint*.pt", "config.json")
    for file in [path] if path.is_file() else [file for pattern in patterns for file in path.glob(pattern)]:
        with contextlib.suppress(UserError):
            if is_average(Checkpoint.read(file)):
                continue
        raise UserError(
            f"The last word, {path}, is taken as DEST, but it exists and lmkit has no record of it as an average. "
            "Add a new DEST after the models, such as average.pt."
        )
