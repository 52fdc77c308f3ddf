"""The object that `Task.predict` gets. Each rank reads the whole input, and runs the model on its share."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lmkit.checkpoint.compatibility import dictionary_difference
from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.inputs import FilesConfig, input_files
from lmkit.data.readers.table_format import TableConfig
from lmkit.data.storage.folder import DICTIONARY
from lmkit.data.storage.folder_writer import write_folder
from lmkit.distributed.device import Device
from lmkit.distributed.group import Group
from lmkit.errors import UserError
from lmkit.inference.handle import Handle
from lmkit.interop.served_heads import require_served_head
from lmkit.progress import progress_bar
from lmkit.tasks.base import Split, Task
from lmkit.training.loaded import LoadedModel
from lmkit.training.objective import Objective
from lmkit.training.parallelize import parallelize
from lmkit.training.setup import build_criterion
from lmkit.training.validation import Validation


class _NothingLeft(Exception):
    """Raised to leave `Task.predict` early on a rank other than 0, since only rank 0 formats the predictions."""


class RankPredictor:
    """The `Predictor` that `Task.predict` gets on one rank. It reads the input and runs the model on it.

    Args:
        loaded: The model and its task.
        reading: The values of the task's `preprocess_config`, which say how to read a raw file.
        source: A raw file, or a data folder.
        subset: The split to predict for, if `source` is a data folder.
        scratch: An empty folder for temporary files.
        group: The ranks that share the work.
    """

    def __init__(
        self, loaded: LoadedModel, reading: FilesConfig, source: str, subset: str, scratch: Path, group: Group
    ) -> None:
        require_served_head(loaded)
        refuse_shared_pipe(source, group)
        self._loaded, self._source, self._subset, self._scratch, self._group = loaded, source, subset, scratch, group
        self.options: Any = dataclasses.replace(reading, trainpref=[], validpref=[], testpref=[source])
        self._device = Device.choose(loaded.cfg.common)
        self.handle = Handle(loaded.cfg, loaded.task, loaded.model.to(self._device.place))
        kind = type(loaded.task)
        self._by_line = kind.predict is Task.predict and kind.predict_line is not Task.predict_line

    def rows(self) -> Iterable[dict[str, Any]]:
        """Run the task's `predict`, and return the output dicts that it yields. Use the result only on rank 0."""
        task, group = self._loaded.task, self._group
        if self._by_line and group.size > 1:
            turns = itertools.zip_longest(*group.gather(list(task.predict(self))))
            return [row for turn in turns for row in turn if row is not None]
        if group.is_first:
            return task.predict(self)
        with contextlib.suppress(_NothingLeft):
            next(task.predict(self), None)
        return []

    def lines(self) -> Iterator[tuple[str, int, str]]:
        """Yield the file name, the line number and the text of each line that this rank must handle.

        The input is read as preprocessing reads it, so a JSON Lines file gives the lines of its texts.
        """
        if not self._by_line and not self._group.is_first:
            raise _NothingLeft
        key, by_sentence = getattr(self.options, "json_key", None), getattr(self.options, "split_sentences", False)
        table_format = self.options if isinstance(self.options, TableConfig) else None
        lines = (
            (file.name, number, text)
            for file in input_files(self.options, self._scratch)["test"]
            for number, text in enumerate(_lines_of(Corpus([file], key, by_sentence, table_format)), 1)
        )
        if self._by_line:  # lines are sharded round-robin across the ranks
            return itertools.islice(lines, self._group.rank, None, self._group.size)
        return lines

    def run(self) -> tuple[Split, dict[int, Any]]:
        """Run the model on the whole input. Return the input split, and the criterion's predictions by sample id."""
        parts = list(self.run_in_parts())
        return parts[0][0], {index: found for _, predictions in parts for index, found in predictions.items()}

    def run_in_parts(self) -> Iterator[tuple[Split, dict[int, Any]]]:
        """Run the model, and yield (input split, predictions by sample id) for one range of samples at a time."""
        cfg, task, checkpoint = self._loaded.cfg, self._loaded.task, self._loaded.checkpoint
        if is_data_folder(self._source):
            task.cfg.data, name = self._source, self._subset
            theirs = type(task).setup(task.cfg).dictionary
            theirs.adopt_specials(checkpoint.dictionary)
            if difference := dictionary_difference(checkpoint, theirs):
                raise UserError(f"{checkpoint.source}: {difference}. Give the raw file instead.")
        else:
            task.cfg.data, name = str(self._scratch / "data"), "test"
            with write_folder(self._scratch / "data", {}) as out:
                out.earlier_assets, out.for_predicting = dict(task.assets), True
                task.preprocess(self.options, lambda corpus: task.tokenizer, out)
        objective = Objective(self.handle.model, build_criterion(cfg, task, checkpoint), task)
        replica = parallelize(objective, cfg.distributed_training, self._device, self._group, training=False)
        validation = Validation(cfg, task, name, objective.max_positions)
        with progress_bar("Predicting", len(validation.dataset)) as advance:
            for predictions in validation.predictions_in_parts(replica, advance):
                if self._group.is_first:
                    yield validation.split, predictions
        if not self._group.is_first:
            raise _NothingLeft


def refuse_shared_pipe(source: str, group: Group) -> None:
    """Raise a `UserError` if several ranks would read one pipe, of which each would get only a part."""
    path = Path(source).expanduser()
    if group.size > 1 and path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"Every rank reads the input, and {source} is a pipe. Give a file.")


def is_data_folder(source: str) -> bool:
    """Return whether an input is preprocessed data, and not a raw file or a folder of raw files."""
    path = Path(source).expanduser()
    return (path / DICTIONARY).exists() or any(path.rglob("*.idx"))


def _lines_of(corpus: Corpus) -> Iterator[str]:
    return (text for chunk in corpus.chunks("Predicting") for text in chunk.decode().split("\n")[:-1])
