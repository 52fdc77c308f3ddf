"""`lmkit-preprocess`"""

import dataclasses
import time
from collections.abc import Sequence

from lmkit.cli.arguments import Arguments
from lmkit.config.fields import plain
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import Schema, resolve
from lmkit.config.settings import Setting, last_value
from lmkit.data.readers.corpus import Corpus
from lmkit.data.storage.folder_writer import write_folder
from lmkit.data.tokenizers import Tokenizer, tokenizer_name_for
from lmkit.messages import notice
from lmkit.ownership import output_path
from lmkit.registry import TASKS, TOKENIZERS
from lmkit.tasks.base import Task

_DESCRIPTION = """Turn raw files into a data folder. --task NAME uses that task's own preprocessing.
--tokenizer takes a name, or a trained tokenizer: a FILE.model, a data folder or a checkpoint.

  lmkit-preprocess --trainpref train.txt --validpref valid.txt --destdir data --tokenizer sentencepiece"""


def command_line(task: type[Task]) -> CommandLine:
    command_schema = Schema(
        {"preprocess": task.preprocess_config}, {"tokenizer": TOKENIZERS}, {"tokenizer": "whitespace"}
    )
    return CommandLine("lmkit-preprocess", _DESCRIPTION, command_schema, switches=("task",))


def run(argv: Sequence[str]) -> int:
    start = time.monotonic()
    arguments = Arguments(command_line(Task), argv)  # type: ignore[type-abstract]
    task_name = last_value(arguments.early, "task._name")
    task: type[Task] = TASKS[task_name].target if task_name not in (None, "translation") else Task
    arguments.line = command_line(task)
    arguments.early += (tokenizer := _tokenizer_settings(arguments.early))
    if arguments.answer_help():
        return 0
    user = [setting for setting in arguments.settings() if setting.key != "task._name"]
    resolved = resolve(arguments.line.command_schema, [*user, *tokenizer])
    cfg, tokenizer_cfg = resolved.sections["preprocess"], resolved.sections["tokenizer"]

    made: list[Tokenizer] = []

    def make_tokenizer(corpus: Corpus | None) -> Tokenizer:
        made.append(TOKENIZERS[resolved.names["tokenizer"]].target.build(tokenizer_cfg, corpus, cfg.threads))
        return made[-1]

    # The number of workers is left out, because it changes nothing in the folder.
    recipe = {"task": task_name, "preprocess": plain(dataclasses.replace(cfg, workers=None, destdir=""))}
    recipe["tokenizer"] = plain(tokenizer_cfg)
    with write_folder(output_path(cfg.destdir, "--destdir"), recipe, cfg.overwrite) as out:
        task.preprocess(cfg, make_tokenizer, out)
    if not made and any(name.startswith("tokenizer.") for name in resolved.given):
        notice("--tokenizer and its options change nothing: this data brings its own symbols.")
    notice(f"Wrote {cfg.destdir} in {time.monotonic() - start:.1f} s.")
    return 0


def _tokenizer_settings(settings: Sequence[Setting]) -> list[Setting]:
    """`--tokenizer FILE` means the kind of tokenizer that reads it, with that file as an option."""
    source = last_value(settings, "tokenizer._name")
    if source is None or (name := tokenizer_name_for(str(source))) == source:
        return []
    return [Setting("tokenizer", name, "--tokenizer"), Setting("tokenizer_source", source, "--tokenizer")]
