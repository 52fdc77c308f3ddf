"""Running the `main` functions of fairseq-generate, fairseq-interactive and fairseq-eval-lm on any checkpoint."""

import argparse
import ast
import contextlib
import importlib
import io
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.settings import Setting
from lmkit.data.storage.folder import MANIFEST, DataFolder, shard_paths, tokenizer_records
from lmkit.errors import UserError, describe_file_error, suggestion
from lmkit.interop.fairseq.dictionaries import folder_with_dictionaries
from lmkit.interop.fairseq.writing import training_flags
from lmkit.interop.fairseq_plugins import library
from lmkit.interop.fairseq_plugins.bridge.calls import overrides
from lmkit.interop.fairseq_plugins.bridge.weights import describe_misfit
from lmkit.interop.fairseq_plugins.command_flags import CommandFlags
from lmkit.messages import notice, warn
from lmkit.registry import FAIRSEQ_PREFIX

_RESULT = re.compile(r"[A-Z]+-\d+(_\d+)?\t|Generate \S+ with beam=")  # how each line of fairseq's results starts


class FairseqCommand:
    """One of fairseq's commands, for a model or an ensemble. Creating it switches to the real fairseq.

    Args:
        name: "generate", "interactive" or "eval-lm".
        checkpoints: The models.
        task: The value of `--task`, or None for the task of the first model's training.
        words: The command's arguments.
        settings: The values of a config file, or the keyword arguments of a Python call.

    Attributes:
        flags: The parser of the command's flags.
    """

    def __init__(
        self,
        name: str,
        checkpoints: Sequence[Checkpoint],
        task: str | None,
        words: Sequence[str],
        settings: Sequence[Setting],
    ) -> None:
        self._name, self._checkpoints = name, checkpoints
        library.use_real(f"lmkit-{name} of {checkpoints[0].source}")
        notice(f"This command runs fairseq-{name}, with {library.in_use()}.")
        saved = [training_flags(checkpoint) for checkpoint in checkpoints]
        architectures = importlib.import_module("fairseq.models").ARCH_MODEL_REGISTRY
        for checkpoint, each in zip(checkpoints, saved, strict=True):
            _require_part(architectures, "architecture", each["arch"], checkpoint)
        tasks = importlib.import_module("fairseq.tasks").TASK_REGISTRY
        if task is None:
            task = str(saved[0]["task"])
            _require_part(tasks, "task", task, checkpoints[0])
        elif (task := task.removeprefix(FAIRSEQ_PREFIX)) not in tasks:
            hint = suggestion(task, tasks) or " If it comes from a plugin, add --user-dir."
            raise UserError(f"fairseq has no task called {task!r}.{hint}")
        if name == "eval-lm" and not hasattr(tasks[task], "eval_lm_dataloader"):
            raise UserError(
                f"{checkpoints[0].source} is for --task {task}, which has no perplexity. Use lmkit-validate, or for a "
                "language model add --task language_modeling."
            )
        self.flags = CommandFlags(name, task, saved[0], words, settings)

    def arguments(self) -> argparse.Namespace:
        """Return the checked values of all flags, for `run`."""
        with library.reporting_errors():
            args = self.flags.parse()
        args.path = ":".join(checkpoint.source for checkpoint in self._checkpoints)
        args.arch = self.flags.saved["arch"]  # some tasks look at it
        _check_options(args, self._name)
        if "data" in args:
            args.data = self._data(args.data)
        if self._name == "generate" and args.num_shards > 1:  # fairseq-generate reads only the other two flags
            args.distributed_world_size, args.distributed_rank = args.num_shards, args.shard_id
        if self._name == "eval-lm" and not (args.batch_size or args.max_tokens):
            args.batch_size = self.flags.saved.get("batch_size")  # some models keep a state for each row
        if self._name == "interactive" and not args.bpe and getattr(args, "data", None):
            _warn_of_subwords(Path(shard_paths(args.data)[0]))
        return args

    def _data(self, given: str | None) -> str:
        """Return the data folder. Raw text needs only its dictionaries, which may also lie beside the model."""
        if given:
            return ":".join(str(Path(folder).expanduser()) for folder in shard_paths(given))
        source = self._checkpoints[0].source
        if self._name == "interactive" and (found := folder_with_dictionaries(Path(source), None, self.flags.saved)):
            return str(found)
        other = " For raw text, use lmkit-interactive." if self._name == "generate" else ""
        raise UserError(f"Name the data folder, as in: lmkit-{self._name} DATA --path {source}.{other}")

    def run(
        self,
        args: argparse.Namespace,
        take_result: Callable[[str], None],
        take_log: Callable[[logging.LogRecord], None],
        buffers: Iterator[list[str]] | None = None,
    ) -> Any:
        """Call the command's `main`, and return what that returns.

        Args:
            args: The result of `arguments`.
            take_result: It gets each printed line of the results, such as "H-0\\t...". Others go to standard error.
            take_log: It gets the command's log records, except warnings, which are shown.
            buffers: For "interactive", the lines of the input, in the groups that are translated together.
        """
        args = argparse.Namespace(**vars(args) | {"results_path": None})
        with contextlib.ExitStack() as stack:
            stack.enter_context(library.reporting_errors())
            stack.callback(np.random.set_state, np.random.get_state())
            module = importlib.import_module(f"fairseq_cli.{self._name.replace('-', '_')}")
            if buffers is not None:
                stack.enter_context(mock.patch.object(module, "buffered_read", lambda *_: buffers))
            stack.enter_context(self._checking_models(getattr(args, "data", "the data")))
            stack.enter_context(_logging_to(logging.getLogger(module.__name__), take_log))
            stack.enter_context(contextlib.redirect_stdout(_Results(take_result)))
            try:
                return module.main(args)
            except FileNotFoundError as error:
                raise UserError(describe_file_error(error) if error.filename else f"{error}.") from None
            except ZeroDivisionError as error:  # fairseq divides by the time that it has spent on sentences
                if traceback.extract_tb(error.__traceback__)[-1].filename != module.__file__:
                    raise
                raise UserError(
                    f"The task has no batch of {args.gen_subset} that fairseq can translate. For a multilingual model, "
                    "name one direction with --source-lang and --target-lang."
                ) from None

    @contextlib.contextmanager
    def _checking_models(self, data: str) -> Iterator[None]:
        """Within the block, say in plain words if a model that fairseq loads does not belong to the data."""
        utilities = importlib.import_module("fairseq.checkpoint_utils")
        original = utilities.load_model_ensemble_and_task

        def load(filenames: Sequence[str], *arguments: Any, **options: Any) -> Any:
            try:
                loaded = original(filenames, *arguments, **options)
            except RuntimeError as error:
                if not (problems := describe_misfit(error)):
                    raise
                raise UserError(
                    f"{':'.join(filenames)} does not fit the model that the task builds for {data}: {problems}. "
                    "Use the dictionaries and the task's options of its training."
                ) from error
            if self._name != "eval-lm" and _is_only_an_encoder(loaded[0][0], loaded[2]):
                raise UserError(f"{filenames[0]} is an encoder, which cannot generate text. Use lmkit-validate.")
            for checkpoint in self._checkpoints:
                if checkpoint.source in filenames and not _has_dictionary(loaded[2], checkpoint):
                    warn(f"{checkpoint.source} was trained with other dictionaries than those of {data}.")
            return loaded

        with mock.patch.object(utilities, "load_model_ensemble_and_task", load):
            yield


def _require_part(registry: Any, kind: str, name: str, checkpoint: Checkpoint) -> None:
    if name not in registry:
        raise UserError(
            f"{checkpoint.source} was made with the {kind} {name!r}, which fairseq does not have. "
            "Add its plugin with --user-dir."
        )


def _check_options(args: argparse.Namespace, command: str) -> None:
    """Raise a `UserError` for a value that fairseq would misread, or ignore."""
    try:
        is_dict = isinstance(ast.literal_eval(args.model_overrides), dict)
    except (ValueError, SyntaxError):
        is_dict = False
    if not is_dict:
        raise UserError(f"--model-overrides is {args.model_overrides}, but takes a dict, as in \"{{'dropout': 0}}\".")
    if args.bf16:
        raise UserError(f"fairseq-{command} cannot compute in bfloat16. Remove --bf16, or use --fp16.")
    if args.distributed_world_size > 1 and command != "generate":
        raise UserError(f"lmkit runs fairseq-{command} in one process. Remove --distributed-world-size.")
    if args.results_path is not None and command != "generate":
        raise UserError(f"--results-path is for lmkit-generate. Redirect the output of lmkit-{command} instead.")
    if not 0 <= args.shard_id < args.num_shards:
        raise UserError(f"--shard-id {args.shard_id} must be from 0 to below --num-shards, which is {args.num_shards}.")
    if command == "eval-lm" and ":" in args.path and not Path(args.path).is_file():
        raise UserError("fairseq-eval-lm scores one model, not an ensemble. Give one checkpoint to --path.")


def _warn_of_subwords(folder: Path) -> None:
    """Warn if lmkit-preprocess has tokenised the data, since fairseq knows nothing of that tokenizer."""
    records = tokenizer_records(DataFolder(folder).manifest) if (folder / MANIFEST).is_file() else {}
    if names := {record["tokenizer"]["name"] for record in records.values()} - {"whitespace"}:
        warn(
            f"{folder} was made with --tokenizer {min(names)}, but fairseq splits the input at spaces. Give text that "
            "is already in tokens, or add fairseq's flags, such as --bpe sentencepiece --sentencepiece-model FILE."
        )


def _is_only_an_encoder(model: Any, task: Any) -> bool:
    """Return whether the model has no decoder, and its task has no way of its own to generate with it."""
    base = importlib.import_module("fairseq.tasks").FairseqTask
    is_standard = not overrides(task, base, "build_generator", "inference_step")
    return is_standard and isinstance(model, importlib.import_module("fairseq.models").FairseqEncoderModel)


def _has_dictionary(task: Any, checkpoint: Checkpoint) -> bool:
    """Return False if the checkpoint has recorded a dictionary, and the task has only others."""
    symbols = checkpoint.dictionary.symbols
    candidates = list(getattr(task, "dicts", {}).values())  # a multilingual task has one for each language
    for side in ("source_dictionary", "target_dictionary"):
        with contextlib.suppress(NotImplementedError):
            candidates.append(getattr(task, side))
    known = [each.symbols for each in candidates if hasattr(each, "symbols")]
    return not (checkpoint.knows_symbols and known) or any(each[: len(symbols)] == symbols for each in known)


class _Results(io.TextIOBase):
    """Stands for standard output, and tells fairseq's results from whatever else a plugin prints."""

    def __init__(self, take_result: Callable[[str], None]) -> None:
        self._take_result, self._follows_result = take_result, False

    def write(self, text: str) -> int:
        is_line_end = self._follows_result and text == "\n"  # `print` writes that on its own
        self._follows_result = bool(_RESULT.match(text))
        if self._follows_result:
            self._take_result(text)
        elif not is_line_end:
            sys.stderr.write(text)
        return len(text)


@contextlib.contextmanager
def _logging_to(logger: logging.Logger, take_log: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Within the block, show the logger's warnings as lmkit's, and give its other records to `take_log`."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warn(record.getMessage())
        else:
            take_log(record)
        return False

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        logger.setLevel(level)
