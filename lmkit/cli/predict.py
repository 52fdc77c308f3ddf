"""The command `lmkit-predict`."""

from collections.abc import Sequence

from lmkit.api.evaluation import evaluation_schema
from lmkit.api.prediction import PredictConfig, run_prediction
from lmkit.api.zero_shot import ZeroShotConfig
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import CommandLine
from lmkit.messages import emit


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


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(command_line(), argv)
    if arguments.answer_help():
        return 0
    return run_prediction(CommandRequest(["predict", *argv], arguments), take_line=emit).status
