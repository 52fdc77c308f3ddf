"""The command `lmkit-interactive`."""

from collections.abc import Sequence

from lmkit.api.interactive import SCHEMA, run_interactive
from lmkit.cli.arguments import Arguments
from lmkit.cli.fairseq_decoding import ran_in_fairseq, without_fairseq_flags
from lmkit.config.flags import CommandLine
from lmkit.messages import emit

LINE = CommandLine(
    "lmkit-interactive",
    "Translate lines of raw text from the keyboard, a pipe or a file. Only a fairseq checkpoint needs DATA.\n\n"
    "  lmkit-interactive --path checkpoints/checkpoint_best.pt --beam 5",
    SCHEMA,
    positional="data",
    switches=("task",),
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if ran_in_fairseq("interactive", arguments):
        return 0
    arguments.argv = without_fairseq_flags(argv)
    if arguments.answer_help():
        return 0
    run_interactive(arguments.settings(), print_line=emit)
    return 0
