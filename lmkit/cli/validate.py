"""The command `lmkit-validate`."""

from collections.abc import Sequence

from lmkit.api.evaluation import run_validation, validation_schema
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import CommandLine

LINE = CommandLine(
    "lmkit-validate",
    "Score a model on the splits of --valid-subset.\n\n  lmkit-validate data --path checkpoints/checkpoint_best.pt",
    validation_schema(),
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if arguments.answer_help():
        return 0
    return run_validation(CommandRequest(["validate", *argv], arguments)).status
