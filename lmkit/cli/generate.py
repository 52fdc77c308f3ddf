"""The command `lmkit-generate`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lmkit.api.generation import SCHEMA, run_generation
from lmkit.cli.arguments import Arguments
from lmkit.cli.fairseq_decoding import ran_in_fairseq, without_fairseq_flags
from lmkit.config.flags import CommandLine
from lmkit.config.settings import last_value
from lmkit.errors import UserError
from lmkit.messages import emit

LINE = CommandLine(
    "lmkit-generate",
    "Translate a split of DATA with an encoder-decoder, and score the result. Or generate text for prompts.\n\n"
    "  lmkit-generate data --path checkpoints/checkpoint_best.pt --gen-subset test --beam 5\n"
    '  lmkit-generate --path hf:gpt2 --prompt "Once upon a time" --top-p 0.9 --seed 1\n'
    "  lmkit-generate --path hf:HuggingFaceTB/SmolLM2-135M-Instruct --chat",
    SCHEMA,
    positional="data",
    switches=("task",),
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if ran_in_fairseq("generate", arguments):
        return 0
    arguments.argv = without_fairseq_flags(argv)
    if arguments.answer_help():
        return 0
    if not any(setting.origin == "--path" for setting in arguments.early):
        _read_bare_word_as_model(arguments)
    run_generation(arguments.settings(), print_line=emit)
    return 0


def _read_bare_word_as_model(arguments: Arguments) -> None:
    """Without the flag `--path`, make the word that has no flag name the model, unless it is a data folder."""
    arguments.line = dataclasses.replace(LINE, positional="path")
    word = last_value(arguments.settings(), "generate.path")
    if word and any(Path(word).expanduser().glob("*.idx")) and not any(Path(word).expanduser().glob("*.pt")):
        if not last_value(arguments.early, "generate.path"):  # from a config file
            raise UserError(f"{word} is a data folder. Name the model too: --path checkpoints/checkpoint_best.pt")
        arguments.line = LINE
