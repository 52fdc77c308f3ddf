"""The command `lmkit-predict`."""

import dataclasses
import inspect
from collections.abc import Sequence

from lmkit.api.evaluation import evaluation_schema
from lmkit.api.pipelines import chosen_pipeline, pipeline_schema, pipeline_switches
from lmkit.api.prediction import PredictConfig, run_prediction
from lmkit.api.zero_shot import ZeroShotConfig
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import CommandLine
from lmkit.messages import emit
from lmkit.registry import Entry


def command_line() -> CommandLine:
    """Return the flags that are known before the model is opened. Its task adds those for reading raw files."""
    return CommandLine(
        "lmkit-predict",
        "Write a model's predictions as JSON Lines. The task's flags of lmkit-preprocess apply too.\n"
        "With --task sentence_embedding, --output X.npy writes one row of numbers for each line.\n"
        "An encoder-decoder or a chat model also takes lmkit-generate's options for decoding, such as --beam.\n\n"
        "  lmkit-predict reviews.csv --path checkpoints/checkpoint_best.pt --output predictions.jsonl",
        evaluation_schema(predict=PredictConfig, choices=ZeroShotConfig),
        positional="input",
    )


def _with_pipelines(line: CommandLine, chosen: Entry | None) -> CommandLine:
    """Add the flags that turn on the plugins' pipelines. If one is `chosen`, return its flags instead."""
    if chosen:
        schema = pipeline_schema(chosen, PredictConfig)
        return CommandLine(line.prog, inspect.getdoc(chosen.target) or "", schema, positional="input")
    sections = {**line.command_schema.sections, "pipelines": pipeline_switches()}
    return dataclasses.replace(line, command_schema=dataclasses.replace(line.command_schema, sections=sections))


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(command_line(), argv)
    request = CommandRequest(["predict", *argv], arguments)
    arguments.line = _with_pipelines(arguments.line, chosen_pipeline(request))  # the plugins have been imported by now
    if arguments.answer_help():
        return 0
    return run_prediction(request, take_line=emit).status
