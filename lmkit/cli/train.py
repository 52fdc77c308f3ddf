"""The command `lmkit-train`."""

from collections.abc import Sequence

from lmkit.api.training import run_training
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import TRAINING

LINE = CommandLine(
    "lmkit-train",
    "Train a model on a data folder. Run the same command again to resume.\n\n"
    "  lmkit-train data --task masked_lm --max-update 1500",
    TRAINING,
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if arguments.answer_help(default_task="masked_lm"):
        return 0
    return run_training(CommandRequest(["train", *argv], arguments)).status
