"""`lmkit-predict`"""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkit.cli.arguments import Arguments, required_model
from lmkit.cli.evaluation import evaluation_schema
from lmkit.config import option
from lmkit.config.fields import options_of
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import resolve
from lmkit.config.settings import Setting, last_value, settings_from
from lmkit.data.binarize import FilesConfig, input_files
from lmkit.data.corpus import Corpus
from lmkit.data.folder_writer import write_folder
from lmkit.errors import UserError
from lmkit.files import atomic_write
from lmkit.messages import emit, notice
from lmkit.progress import progress_bar
from lmkit.registry import TASKS
from lmkit.tasks.base import Split

if TYPE_CHECKING:
    from lmkit.training.loaded import LoadedModel


@dataclasses.dataclass
class PredictConfig:
    """Input and output"""

    input: str = option("", "a raw file, as lmkit-preprocess reads it, or a data folder; it may also stand alone")
    output: str | None = option(None, "write the rows into this file (default: standard output)")
    gen_subset: str = option("test", "the split of a data folder")


def _line(**sections: type) -> CommandLine:
    return CommandLine(
        "lmkit-predict",
        "Write a model's predictions as JSON Lines. The task's flags of lmkit-preprocess apply too.\n\n"
        "  lmkit-predict reviews.csv --path checkpoints/checkpoint_best.pt --output predictions.jsonl",
        evaluation_schema(predict=PredictConfig, **sections),
        positional="input",
    )


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(_line(), argv)
    if arguments.answer_help():
        return 0
    source = required_model(last_value(arguments.early, "common_eval.path"))
    from lmkit.interop import open_model
    from lmkit.training.inheritance import for_evaluation
    from lmkit.training.loaded import LoadedModel

    checkpoint = open_model(source)
    inherited = for_evaluation(checkpoint, arguments.early)
    reading = TASKS[last_value([*inherited, *arguments.early], "task._name")].target.preprocess_config
    arguments.line = _line(preprocess=reading)
    user = arguments.settings(inherited)
    sections = resolve(arguments.line.layout, user, inherited).sections
    options: PredictConfig = sections["predict"]
    if not options.input:
        raise UserError("Name the file to predict for. See --help.")
    if options.output and Path(options.output).resolve() in (Path(options.input).resolve(), Path(source).resolve()):
        raise UserError(f"--output {options.output} would overwrite the input or the model. Choose another.")
    for setting in (setting for setting in user if setting.name in ("trainpref", "validpref", "testpref", "destdir")):
        raise UserError(f"{setting.origin} is for lmkit-preprocess. Here, use --input and --output.")
    user = [*settings_from(sections["common_eval"].model_overrides, "--model-overrides"), *user]
    own = {name for kind in (PredictConfig, reading) for field in options_of(kind).values() for name in field.names}
    loaded = LoadedModel.of(checkpoint, [setting for setting in user if _is_for_the_model(setting, own)])
    with tempfile.TemporaryDirectory() as scratch:
        predictor = _Predictor(loaded, options, sections["preprocess"], Path(scratch))
        _write((json.dumps(row, default=_plain) for row in loaded.task.predict(predictor)), options.output)
    return 0


def _is_for_the_model(setting: Setting, others: set[str]) -> bool:
    return setting.name not in {*others, "path", "model_overrides"} - {"seed"}


def _plain(value: Any) -> Any:
    return value.tolist()  # an array or a tensor


def _write(rows: Iterator[str], output: str | None) -> None:
    if not output:
        for row in rows:
            emit(row)
        return
    count = 0
    try:
        with atomic_write(Path(output).expanduser()) as stream:
            for count, row in enumerate(rows, 1):  # noqa: B007
                stream.write(row.encode() + b"\n")
    except OSError as error:
        raise UserError(f"Cannot write --output {output}: {error.strerror}.") from None
    notice(f"Wrote {count:,} predictions to {output}.")


class _Predictor:
    def __init__(self, loaded: "LoadedModel", options: PredictConfig, reading: FilesConfig, scratch: Path) -> None:
        from lmkit.hub.handle import Handle
        from lmkit.training.device import Device

        self._loaded, self._options, self._scratch = loaded, options, scratch
        self.options = dataclasses.replace(reading, trainpref=[], validpref=[], testpref=[options.input])
        self._device = Device.choose(loaded.cfg.common)
        self.handle = Handle(loaded.cfg, loaded.task, loaded.model.to(self._device.place))

    def lines(self) -> Iterator[tuple[str, int, str]]:
        """As preprocessing finds them, so that JSON Lines gives the lines of its texts."""
        for file in input_files(self.options, self._scratch)["test"]:
            corpus = Corpus(
                [file], getattr(self.options, "json_key", None), getattr(self.options, "split_sentences", False)
            )
            texts = (text for chunk in corpus.chunks("Predicting") for text in chunk.decode().split("\n")[:-1])
            yield from ((file.name, number, text) for number, text in enumerate(texts, 1))

    def run(self) -> tuple[Split, dict[int, Any]]:
        from lmkit.training.compatibility import dictionary_difference
        from lmkit.training.objective import Objective
        from lmkit.training.validation import Validation

        cfg, task, checkpoint = self._loaded.cfg, self._loaded.task, self._loaded.checkpoint
        if Path(self._options.input).expanduser().is_dir():
            task.cfg.data, name = self._options.input, self._options.gen_subset
            if difference := dictionary_difference(checkpoint, type(task).setup(task.cfg).dictionary):
                raise UserError(f"{checkpoint.source}: {difference}. Give the raw file instead.")
        else:
            task.cfg.data, name = str(self._scratch / "data"), "test"
            with write_folder(self._scratch / "data", {}) as out:
                out.earlier_assets, out.for_predicting = dict(task.assets), True
                task.preprocess(self.options, lambda corpus: task.tokenizer, out)
        objective = Objective.around(self.handle.model, cfg, task).to(self._device.place)
        objective.load_criterion(checkpoint, cfg)
        validation = Validation(cfg, task, name, objective.max_positions)
        with progress_bar("Predicting", len(validation.dataset)) as advance:
            return validation.split, validation.score(objective, self._device, advance)[1]
