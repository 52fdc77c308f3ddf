"""`lmkit.preprocess`, and the work of `lmkit-preprocess`."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest
from lmkit.api.request import Outcome, Request
from lmkit.config.fields import plain
from lmkit.config.resolve import Schema, resolve
from lmkit.config.settings import Setting, last_value
from lmkit.data.readers.token_list import VocabularyConfig, tokens_to_add
from lmkit.data.storage.folder_writer import write_folder
from lmkit.data.tokenizers import Tokenizer, tokenizer_name_for
from lmkit.data.tokenizers.added import add_tokens
from lmkit.data.tokenizers.base import TokenizerMaker
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.ownership import output_path
from lmkit.registry import TASKS, TOKENIZERS
from lmkit.tasks.base import Task
from lmkit.tasks.translation.options import PAIR_OPTIONS


def preprocess(**options: Any) -> Path:
    """Turn raw files into a data folder for `lmkit.train`, and return the folder's path.

    Args:
        **options: The flags of `lmkit-preprocess`, with underscores. The usual ones are `trainpref` and `validpref`
            (the raw files), `destdir` (the folder to write), `tokenizer`, `vocab_size`, and `task` for a task that
            reads files of its own. With `source_lang` and `target_lang`, the raw files are parallel text.

    Raises:
        UserError: An option or an input file is wrong.
    """
    return Path(call_isolated(lambda: run_preprocessing(KeywordRequest("preprocess", options)), uses_torch=False))


def run_preprocessing(request: Request) -> Outcome:
    """Turn the raw files that the user's options name into a data folder. The result's `value` is the folder's path."""
    start = time.monotonic()
    task = preprocessing_task(request.early)
    schema = preprocessing_schema(task)
    from_tokenizer_file = tokenizer_file_settings(request.early)
    request.early.extend(from_tokenizer_file)
    user = [setting for setting in request.settings(schema) if setting.key != "task._name"]
    resolved = resolve(schema, [*user, *from_tokenizer_file])
    cfg, tokenizer_cfg = resolved.sections["preprocess"], resolved.sections["tokenizer"]
    make_tokenizer = TokenizerMaker(resolved.names["tokenizer"], tokenizer_cfg, cfg.threads)
    recipe = {
        "task": last_value(request.early, "task._name"),
        # The number of workers and the destination are left out, because they change nothing in the folder.
        "preprocess": plain(dataclasses.replace(cfg, workers=None, destdir="")),
        "tokenizer": plain(tokenizer_cfg),
    }
    if added := resolved.sections["vocabulary"].add_tokens:
        recipe["add_tokens"] = added
    destination = output_path(cfg.destdir, "--destdir")
    with write_folder(destination, recipe, cfg.overwrite) as out:
        extension = _Extension(tokens_to_add(added, cfg, out.scratch))
        if added:
            make_tokenizer.extend = extension
        task.preprocess(cfg, make_tokenizer, out)
        if added and not extension.is_used:
            raise UserError("Tokens cannot be added here, since this data brings its own symbols. Drop --add-tokens.")
    if not make_tokenizer.is_used and any(name.startswith("tokenizer.") for name in resolved.given):
        notice("--tokenizer and its options change nothing: this data brings its own symbols.")
    notice(f"Wrote {cfg.destdir} in {time.monotonic() - start:.1f} s.")
    return Outcome(value=str(destination))


@dataclasses.dataclass
class _Extension:
    """Adds the tokens of `--add-tokens` to each tokenizer that a task builds, and records that it has."""

    tokens: list[str]
    is_used: bool = False

    def __call__(self, tokenizer: Tokenizer) -> Tokenizer:
        self.is_used = True
        return add_tokens(tokenizer, self.tokens)


def preprocessing_task(settings: Sequence[Setting]) -> type[Task]:
    """Return the class of `--task`. Without one, languages or columns mean `translation`, and else it is `Task`."""
    name = last_value(settings, "task._name")
    if name is not None and TASKS[name].runs_on:  # as in fairseq, such a task leaves the files' layout to the flags
        TASKS[name].target.warn_of_own_dictionary()
        name = None
    if name is None and not any(last_value(settings, option) for option in PAIR_OPTIONS):
        return Task
    task: type[Task] = TASKS[name or "translation"].target
    return task


def preprocessing_schema(task: type[Task]) -> Schema:
    """Return which options `lmkit-preprocess` takes for this task: the task's own, and the tokenizer's."""
    sections = {"preprocess": task.preprocess_config, "vocabulary": VocabularyConfig}
    return Schema(sections, {"tokenizer": TOKENIZERS}, {"tokenizer": "whitespace"})


def tokenizer_file_settings(settings: Sequence[Setting]) -> list[Setting]:
    """Translate `--tokenizer FILE` into the name of the tokenizer that reads the file, and the file as its option."""
    source = last_value(settings, "tokenizer._name")
    if source is None or (name := tokenizer_name_for(str(source))) == source:
        return []
    return [Setting("tokenizer", name, "--tokenizer"), Setting("tokenizer_source", source, "--tokenizer")]
