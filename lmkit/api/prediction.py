"""`lmkit.predict`, and the work of `lmkit-predict`."""

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkit import released
from lmkit.api.evaluation import evaluation_schema, model_path, task_and_inherited
from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest
from lmkit.api.npy_output import write_embeddings
from lmkit.api.pipelines import chosen_pipeline, pipeline_rows, pipeline_schema, pipeline_switches
from lmkit.api.ranks import on_ranks
from lmkit.api.request import Outcome, Request
from lmkit.api.zero_shot import ZeroShot, ZeroShotConfig
from lmkit.config import option
from lmkit.config.clashes import newer_names, plugin_options
from lmkit.config.fields import flag_of, options_of
from lmkit.config.resolve import EVALUATION, Resolved, resolve
from lmkit.config.settings import Setting, last_value, settings_from
from lmkit.errors import UserError
from lmkit.files import write_output
from lmkit.generation.options import Search
from lmkit.messages import notice, warn
from lmkit.ownership import note_input, output_path, refuse_input
from lmkit.registry import PIPELINES, TASKS
from lmkit.tasks.common.seq2seq import Seq2SeqTask
from lmkit.tasks.instruction_tuning.task import InstructionTuningTask

if TYPE_CHECKING:
    from lmkit.distributed.group import Group

_ONLY_FOR_PREPROCESSING = ("trainpref", "validpref", "testpref", "destdir")


@dataclasses.dataclass
class PredictConfig:
    """Options for the input and the output of lmkit-predict."""

    input: str = option(
        "", "the raw file to predict for, as lmkit-preprocess reads it, or a data folder; the word --input is optional"
    )
    output: str | None = option(
        None,
        "write the predictions into this file as JSON Lines, or if its name ends in .npy, their embeddings as one "
        "NumPy array (default: standard output)",
    )
    gen_subset: str = option("test", "the split to predict for, if the input is a data folder")


def predict(input: str | os.PathLike[str] | None = None, **options: Any) -> Iterable[dict[str, Any]]:
    """Run a model on a raw file, and return its predictions as dicts, in the order of the file.

    The result is a list. With `output`, the predictions are written into that file as JSON Lines, and the result is an
    iterator that reads them back, so that they need not all be in memory. An `output` that ends in ".npy" gets their
    embeddings as one array, and each dict then has only `embedding`.

    Args:
        input: A raw file, in the format that the model's task preprocesses, or a data folder.
        **options: The flags of `lmkit-predict`, with underscores. `path` is the model, and is required unless a
            plugin's pipeline is turned on.

    Raises:
        UserError: An option, the model or the input is wrong.
    """
    if isinstance(input, list | tuple):
        raise UserError(
            "lmkit.predict reads one file or data folder, not a list. For texts in memory, use lmkit.load(MODEL)."
        )
    if input is not None:
        options["input"] = input
    result = call_isolated(lambda: run_prediction(KeywordRequest("predict", options)))
    if result["output"]:
        return _read_rows(Path(result["output"]))
    return [json.loads(line) for line in result["lines"]]


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    if _is_npy(path):
        yield from ({"embedding": vector.tolist()} for vector in np.load(path, mmap_mode="r"))
        return
    with path.open("rb") as stream:
        yield from map(json.loads, stream)


def _is_npy(output: Path) -> bool:
    return output.suffix.lower() == ".npy"


def run_prediction(request: Request, take_line: Callable[[str], None] | None = None) -> Outcome:
    """Predict. Each row becomes a line of JSON, which goes into `--output`, or else to `take_line` if that is given.

    Returns an `Outcome` whose `value` is a dict: "output" is the file that was written or None, and "lines" are the
    JSON lines if they went neither there nor to `take_line`.
    """
    if pipeline := chosen_pipeline(request):
        schema = pipeline_schema(pipeline, PredictConfig)
        user = request.settings(schema)
        resolved = resolve(schema, user)
        output = _checked_output(resolved.sections["predict"], user)
        return _deliver(pipeline_rows(pipeline, resolved), output, take_line)
    return on_ranks(request, functools.partial(_predict_as_rank, request, take_line), all_devices=False)


def _predict_as_rank(request: Request, take_line: Callable[[str], None] | None, group: "Group") -> Outcome:
    source = _model_path(request)
    from lmkit.inference.predictor import RankPredictor, is_data_folder
    from lmkit.interop import open_model
    from lmkit.interop.fairseq.reading import as_native
    from lmkit.training.loaded import LoadedModel

    checkpoint = as_native(open_model(source), None, "lmkit-predict")
    task, inherited = task_and_inherited(request, checkpoint)
    task_class = TASKS[last_value([*inherited, *task, *request.early], "task._name")].target
    decoding = {"generation": Search} if issubclass(task_class, Seq2SeqTask | InstructionTuningTask) else {}
    schema = evaluation_schema(
        predict=PredictConfig,
        choices=ZeroShotConfig,
        pipelines=pipeline_switches(),
        preprocess=task_class.preprocess_config,
        **decoding,
    )
    user = [*task, *request.settings(schema, [*inherited, *task])]
    resolved = resolve(schema, user, inherited)
    sections = resolved.sections
    options: PredictConfig = sections["predict"]
    output = _checked_output(options, user)
    if is_data_folder(options.input):
        _check_reading_flags(resolved, options.input)
    elif "predict.gen_subset" in resolved.given:
        warn(f"--gen-subset is for a data folder, and {options.input} is none. All of it is read.")
    user = [*settings_from(sections["common_eval"].model_overrides, "--model-overrides"), *user]
    with tempfile.TemporaryDirectory() as scratch:
        rows: Iterable[dict[str, Any]]
        if sections["choices"].zero_shot:
            rows = ZeroShot(checkpoint, resolved, user, group).predict(options.input, options.gen_subset)
        else:
            loaded = LoadedModel.of(checkpoint, _model_settings(user, sections))
            if isinstance(loaded.task, Seq2SeqTask | InstructionTuningTask):
                loaded.task.search_options = sections["generation"]
            reading = sections["preprocess"]
            rows = RankPredictor(loaded, reading, options.input, options.gen_subset, Path(scratch), group).rows()
        if not group.is_first:
            return Outcome(value={"output": None, "lines": []})
        return _deliver(rows, output, take_line)


def _model_path(request: Request) -> str:
    """Return the value of `--path`. If it is missing, the error also names the pipelines, which need none."""
    try:
        return model_path(request)
    except UserError as error:
        flags = " or ".join(flag_of(entry.name) for entry in PIPELINES.plugin_entries())
        hint = f"Or add {flags}, which needs none." if flags else "If you mean a plugin's pipeline, add --user-dir."
        raise UserError(f"{error} {hint}") from None


def _deliver(rows: Iterable[dict[str, Any]], output: Path | None, take_line: Callable[[str], None] | None) -> Outcome:
    """Write the predictions into `output`, or give their lines to `take_line`, or else return the lines."""
    lines = (json.dumps(row, default=lambda array: array.tolist()) for row in rows)  # tensors become lists
    if output:
        if _is_npy(output):
            write_embeddings(rows, output)
        else:
            _write(lines, output)
        return Outcome(value={"output": str(output.absolute()), "lines": []})
    kept: list[str] = []
    for line in lines:
        (take_line or kept.append)(line)
    return Outcome(value={"output": None, "lines": kept})


def _checked_output(options: PredictConfig, user: Sequence[Setting]) -> Path | None:
    """Check the options for input and output, and return the path of `--output` if there is one."""
    if not options.input:
        raise UserError("Name the file to predict for. See --help.")
    output = None if options.output is None else output_path(options.output, "--output")
    if not Path(options.input).is_dir():  # the files of a folder are noted as they are read
        note_input(options.input)
    if output:
        refuse_input(output, "--output")
        if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".npz"):
            warn(f"{output} will hold JSON Lines, whatever its name. pandas.read_json(path, lines=True) reads it.")
    for setting in user:
        if setting.name in _ONLY_FOR_PREPROCESSING:
            raise UserError(f"{setting.origin} is for lmkit-preprocess. Here, use --input and --output.")
    return output


def _check_reading_flags(resolved: Resolved, folder: str) -> None:
    """Refuse the flags for reading raw files, as the input is a data folder. Warn of those that lmkit once accepted."""
    config: type = type(resolved.sections["preprocess"])
    given = [key.partition(".") for key in sorted(resolved.given)]
    used_elsewhere = {name for section, _, name in given if section != "preprocess"}
    for section, _, name in given:
        if section != "preprocess" or name in used_elsewhere:
            continue
        message = (
            f"{flag_of(name)} is for reading raw files, and {folder} is a data folder, which is used as it was "
            "preprocessed. Give the flag to lmkit-preprocess, or give the raw file here."
        )
        field = options_of(config)[name]
        if not (field.is_from_plugin or any(released.had_option(config, each) for each in field.names)):
            raise UserError(message)
        warn(message)


def _model_settings(user: Sequence[Setting], sections: dict[str, Any]) -> list[Setting]:
    """Return the settings for the model and its task, without those that say what to read and write."""
    others = {"path", "model_overrides"}
    for_plugins = plugin_options({part: type(sections[part]) for part in EVALUATION.components if part in sections})
    io_configs: list[type] = [
        PredictConfig,
        ZeroShotConfig,
        type(sections["pipelines"]),
        type(sections["preprocess"]),
        *([Search] if "generation" in sections else []),
    ]
    for config in io_configs:
        names = {name for field in options_of(config).values() for name in field.names}
        others |= names - (newer_names(config) & for_plugins.keys())
    others.discard("seed")  # preprocessing and the model both have one
    return [setting for setting in user if setting.name not in others]


def _write(lines: Iterable[str], output: Path) -> None:
    count = 0
    with write_output(output, "--output") as stream:
        for line in lines:
            stream.write(line.encode() + b"\n")
            count += 1
    notice(f"Wrote {count:,} predictions to {output}.")
