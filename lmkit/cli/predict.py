"""`lmkit-predict`"""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkit.cli.arguments import Arguments, required_model
from lmkit.cli.evaluation import evaluation_schema
from lmkit.cli.ranks import on_ranks
from lmkit.config import option
from lmkit.config.fields import options_of
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import resolve
from lmkit.config.settings import Setting, last_value, settings_from
from lmkit.errors import UserError
from lmkit.files import write_output
from lmkit.messages import emit, notice
from lmkit.ownership import note_input, output_path, refuse_input
from lmkit.registry import TASKS

if TYPE_CHECKING:
    from lmkit.distributed.group import Group


@dataclasses.dataclass
class PredictConfig:
    """Input and output"""

    input: str = option("", "a raw file, as lmkit-preprocess reads it, or a data folder; it may also stand alone")
    output: str | None = option(None, "write the rows into this file (default: standard output)")
    gen_subset: str = option("test", "the split of a data folder")


def command_line(**sections: type) -> CommandLine:
    return CommandLine(
        "lmkit-predict",
        "Write a model's predictions as JSON Lines. The task's flags of lmkit-preprocess apply too.\n\n"
        "  lmkit-predict reviews.csv --path checkpoints/checkpoint_best.pt --output predictions.jsonl",
        evaluation_schema(predict=PredictConfig, **sections),
        positional="input",
    )


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(command_line(), argv)
    if arguments.answer_help():
        return 0
    return on_ranks(["predict", *argv], arguments.early, lambda group: _predict(arguments, group), all_devices=False)


def _predict(arguments: Arguments, group: "Group") -> int:
    source = required_model(last_value(arguments.early, "common_eval.path"))
    from lmkit.checkpoint.inheritance import for_evaluation
    from lmkit.inference.predictor import RankPredictor
    from lmkit.interop import open_model
    from lmkit.training.loaded import LoadedModel

    checkpoint = open_model(source)
    inherited = for_evaluation(checkpoint, arguments.early)
    reading = TASKS[last_value([*inherited, *arguments.early], "task._name")].target.preprocess_config
    arguments.line = command_line(preprocess=reading)
    user = arguments.settings(inherited)
    sections = resolve(arguments.line.command_schema, user, inherited).sections
    options: PredictConfig = sections["predict"]
    if not options.input:
        raise UserError("Name the file to predict for. See --help.")
    output = None if options.output is None else output_path(options.output, "--output")
    if not Path(options.input).is_dir():  # the files of a folder are noted as they are read
        note_input(options.input)
    if output:
        refuse_input(output, "--output")
    for setting in (setting for setting in user if setting.name in ("trainpref", "validpref", "testpref", "destdir")):
        raise UserError(f"{setting.origin} is for lmkit-preprocess. Here, use --input and --output.")
    user = [*settings_from(sections["common_eval"].model_overrides, "--model-overrides"), *user]
    own = {name for kind in (PredictConfig, reading) for field in options_of(kind).values() for name in field.names}
    loaded = LoadedModel.of(checkpoint, [setting for setting in user if _is_for_the_model(setting, own)])
    with tempfile.TemporaryDirectory() as scratch:
        predictor = RankPredictor(
            loaded, sections["preprocess"], options.input, options.gen_subset, Path(scratch), group
        )
        rows = predictor.rows()
        if group.is_first:
            _write((json.dumps(row, default=_plain) for row in rows), output)
    return 0


def _is_for_the_model(setting: Setting, others: set[str]) -> bool:
    return setting.name not in {*others, "path", "model_overrides"} - {"seed"}


def _plain(value: Any) -> Any:
    return value.tolist()  # an array or a tensor


def _write(rows: Iterator[str], output: Path | None) -> None:
    if not output:
        for row in rows:
            emit(row)
        return
    count = 0
    with write_output(output, "--output") as stream:
        for row in rows:
            stream.write(row.encode() + b"\n")
            count += 1
    notice(f"Wrote {count:,} predictions to {output}.")
