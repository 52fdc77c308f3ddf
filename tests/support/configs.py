"""Config files of other trainers."""

import json
import re
from pathlib import Path

from lmkit.api.training_file import with_translated_file
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.cli.train import LINE
from lmkit.config.file import read_config
from lmkit.config.layouts.translation import translate
from lmkit.config.resolve import TRAINING, resolve
from support import words


def write_config(content):
    """A dict is saved as JSON with a key on each line, and a text as YAML."""
    path = Path("args.yaml" if isinstance(content, str) else "args.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def translated(content, flags=""):
    """The settings of `lmkit-train` with this file."""
    argv = words("--config", write_config(content), flags)
    return with_translated_file(CommandRequest(argv, Arguments(LINE, argv))).settings(TRAINING)


def options(content, flags="--task masked_lm"):
    """The run's options by their names, and its parts by their sections."""
    cfg = resolve(TRAINING, translated(content, flags)).config()
    return {name: value for section in cfg.to_dict().values() for name, value in section.items()} | cfg.names


def suggested_command(err):
    return re.search(r"`(lmkit-preprocess .*?)`", err)[1]


def notices(content):
    return "\n".join(translate(read_config(write_config(content))).notices())


def printed_flags(err):
    return next(line.partition(" stands for: ")[2] for line in err.splitlines() if " stands for: " in line)
