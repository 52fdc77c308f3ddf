"""The base class of tasks."""

import abc
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from lmkit.config import option
from lmkit.data.binarize import PreprocessConfig, binarize
from lmkit.data.datasets.base import IGNORE, Batch, Dataset
from lmkit.data.dictionary import Dictionary
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.storage.folder import DICTIONARY, MANIFEST, DataFolder, is_foreign_index, shard_paths
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.metrics import Scores
from lmkit.models.heads import Heads
from lmkit.ownership import note_input
from lmkit.renamed import KeepsOldNames


@dataclass
class TaskConfig:
    """The options that every task has. Subclass it to add your task's own."""

    data: str = option(
        "", "the folder that lmkit-preprocess wrote; with several, as in a:b:c, each epoch trains on the next one"
    )


@dataclass(frozen=True)
class Split:
    """Says which dataset `Task.load_dataset` is to load: the split's name, the epoch, and whether it is for training.

    Attributes:
        name: The name of the split, such as "train" or "valid".
        training: Whether the dataset is for training.
        epoch: The epoch, from 1, which picks the data folder if there are several. It is 1 outside training.
        combine: Whether the numbered splits `name1`, `name2`, ... are to be appended.
        seed: The seed, for a dataset that is drawn anew in each epoch.
        source: The index of the corpus, when several are blended.
    """

    name: str
    training: bool = False
    epoch: int = 1
    combine: bool = False
    seed: int = 1
    source: int = 0


class Predictor(Protocol):
    """The input and the model of `lmkit-predict`, as `Task.predict` gets them.

    Attributes:
        handle: The model with its tokenizer, as `lmkit.load` returns it.
        options: The command's values of the task's `preprocess_config`.
    """

    handle: Any
    options: Any

    def lines(self) -> Iterator[tuple[str, int, str]]:
        """Yield the file name, the line number and the text of each line of the input."""

    def run(self) -> tuple[Split, dict[int, Any]]:
        """Preprocess the input and run the model. Return the split, and the criterion's predictions by sample id."""

    def run_in_parts(self) -> Iterator[tuple[Split, dict[int, Any]]]:
        """Run the model on the input, and yield the split and the predictions by sample id, a few thousand at a time.

        Unlike `run`, it does not hold all predictions in memory.
        """


class _ComputedUnlessSet:
    """A property without a setter, whose value an assignment to the instance replaces."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._compute(instance)


class Task(KeepsOldNames, abc.ABC):
    """The base class of tasks. A task turns data into samples; the one required method is `load_dataset(split)`.

    Do not read data in `__init__`, because `lmkit.load` builds the task from a checkpoint alone.

    Args:
        cfg: The values of the task's options.
        tokenizer: The tokenizer of the data folder or of the checkpoint. Its dictionary is `self.dictionary`.
        assets: Small files, such as the list of labels, that go from the data folder into every checkpoint.

    Attributes:
        cfg: The values of the task's options.
        tokenizer: The `Tokenizer`.
        dictionary: The tokenizer's `Dictionary`.
        assets: The small files of the data folder or the checkpoint, as bytes by name.
        heads: The output layers that a built-in model gets, as `Heads`. It may be set in `__init__`, or be a property.
        objective: "masked", "causal" or "seq2seq" if the task suits only such models and criterions.
        preprocess_config: The dataclass whose fields are the flags of `lmkit-preprocess --task`.
        changes_each_epoch: Whether `load_dataset` must be called again for every epoch.
        default_epochs: How many epochs a run has if no limit is given. With 0, the limit is counted in updates.
        pretrained_arch: The default `--arch` under `--finetune-from-model`, such as one that makes a model longer.
        fine_tuning_rate: The default `--lr` when starting from a pretrained model, as a share of the usual default.
        goal: The default `--best-checkpoint-metric`, and whether a higher value is better.
        higher_is_better: The endings of the names of other metrics for which a higher value is better.
    """

    objective: ClassVar[str | None] = None
    preprocess_config: ClassVar[type[FilesConfig]] = PreprocessConfig
    heads = Heads()
    changes_each_epoch = False
    default_epochs = 0
    pretrained_arch: ClassVar[str | None] = None
    fine_tuning_rate = 0.1
    goal: tuple[str, bool] = ("loss", False)
    higher_is_better: tuple[str, ...] = (
        "accuracy",
        "f1",
        "exact_match",
        "mcc",
        "pearson",
        "spearman",
        "precision",
        "recall",
    )
    _renamed: ClassVar = {"frame": "special_tokens_around"}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Loading a checkpoint assigns `heads`, so a plugin's method or read-only property must allow that.
        heads = vars(cls).get("heads")
        if isinstance(heads, property) and heads.fset is None:
            heads = heads.fget
        if inspect.isfunction(heads):
            cls.heads = _ComputedUnlessSet(heads)  # type: ignore[assignment]

    @classmethod
    def _inherited_config(cls) -> type:
        """Return the config of a task that is registered without one: the type that its class declares for `cfg`."""
        for base in cls.__mro__:
            declared = inspect.get_annotations(base).get("cfg")
            if isinstance(declared, type) and is_dataclass(declared):
                return declared
        return TaskConfig

    def __init__(self, cfg: Any, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        self.cfg, self.tokenizer, self.assets = cfg, tokenizer, dict(assets)
        self.dictionary = tokenizer.dictionary

    @classmethod
    def preprocess(cls, cfg: Any, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        """Turn raw files into a data folder, for `lmkit-preprocess`. By default, each line becomes a sequence of ids.

        Args:
            cfg: The values of the task's `preprocess_config`.
            make_tokenizer: A function that builds the tokenizer from the training texts, or loads the given one.
            out: The writer of the data folder.
        """
        binarize(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        """Build the task from the data folder `cfg.data`, with its tokenizer and small files such as the label list."""
        first, *others = cls.open_folders(cfg)
        for folder in (first, *others):
            note_input(folder.path / DICTIONARY)
            note_input(folder.path / MANIFEST)
        tokenizer = first.tokenizer()
        for shard in others:
            has_own = shard.has_dictionary  # fairseq reads only the first shard's
            if has_own and (difference := tokenizer.dictionary.difference(shard.tokenizer().dictionary)):
                raise UserError(
                    f"The shards {first.path} and {shard.path} have different dictionaries: {difference}. "
                    "Preprocess them with one --srcdict, or one --tokenizer FILE."
                )
        return cls(cfg, tokenizer, first.assets())

    @classmethod
    def open_folders(cls, cfg: Any) -> list[DataFolder]:
        """Open the data folders that `cfg.data` names, separated by colons."""
        if not cfg.data:
            raise UserError("DATA is required: name a folder that lmkit-preprocess or fairseq-preprocess wrote.")
        return [DataFolder(path) for path in shard_paths(cfg.data)]

    @classmethod
    def offer_tokenizer(cls, cfg: Any, source: str) -> None:
        """A hook that lets the task use a model's tokenizer for data that has none. By default it does nothing.

        It is called before `setup` if the command starts from a model. `source` is that model's path.
        """

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Called after `setup` if the command starts from a model, so that the task can take over its labels.

        Args:
            assets: The assets in the model's checkpoint.
            source: The model's path, for messages.
            exactly: True if the model is evaluated or resumed as it is, and False if it is fine-tuned.
        """

    def pretrained_ids(self, dictionary: Dictionary) -> Sequence[int] | None:
        """Map this task's token ids to those of a pretrained model whose `dictionary` is another.

        Return, for each of the task's ids, the pretrained id whose embedding it starts with. With None, which is
        the default, the two dictionaries must agree.
        """
        return None

    @property
    def folders(self) -> list[DataFolder]:
        """The task's data folders. There are several if DATA is given as a:b:c."""
        return self.open_folders(self.cfg)

    @property
    def shards(self) -> int:
        """The number of data folders. Each epoch trains on the next one."""
        return len(shard_paths(self.cfg.data))

    def parts(self, split: str) -> list[str]:
        """Return the names of a split's numbered pieces that the data folder has, such as train, train1 and train2."""
        return self.folders[0].parts(split)

    def folder(self, split: Split) -> DataFolder:
        """Return the data folder to read this split from. Validation always reads the first folder."""
        folders = self.folders
        return folders[(split.epoch - 1) % len(folders)]

    @property
    def max_positions(self) -> int | None:
        """The most tokens that a sample can have, or None if the task sets no limit."""
        return None

    def build_model(self, build: Callable[[], Any]) -> Any:
        """Return the model. `build()` makes that of `--arch`; override this to add heads to it, or to wrap it."""
        return build()

    def begin_update(self, updates: int) -> None:
        """Called before each update, with the number of updates so far."""

    def score(self, criterion: Any, model: Any, batch: Batch) -> Scores:
        """Return `criterion(model, batch)`. Every forward pass, in training and in evaluation, goes through this."""
        scores: Scores = criterion(model, batch)
        return scores

    @abc.abstractmethod
    def load_dataset(self, split: Split) -> Dataset:
        """Return the dataset of a split. `self.folder(split)` is the data folder to read it from."""

    def dataset(self, split: Split) -> Dataset:
        """Return the dataset that the trainer uses. It is that of `load_dataset`, unless a subclass blends several."""
        return self.load_dataset(split)

    def _begin_epoch(self, epoch: int) -> None:
        """Called before the first update of an epoch, and before the first one after a resume."""

    def _begin_validation(self, epoch: int) -> None:
        """Called before a training validates."""

    def _own_step(self) -> Callable[[Any], None] | None:
        """Return the function that is given the optimizer to make a step, if `optimizer.step()` will not do."""
        return None

    def _state_dict(self) -> dict[str, Any]:
        """Return the plain data and tensors that the task needs in order to resume."""
        return {}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `_state_dict` has returned."""

    def _epochs_from_scratch(self, split: str) -> int:
        """Return how many epochs on this split a run from random weights has, if no limit is given."""
        return self.default_epochs

    def _flag_for_metric(self, metric: str) -> str | None:
        """Return the flag that validation still needs in order to report this metric, if the task knows of one."""
        return None

    def fingerprint(self, split: str) -> dict[str, Any]:
        """Return the data's checksums and the options that decide which samples a split has.

        A run resumes at its position in the data only if this is unchanged. Add your own such options to it.
        """
        return {
            "data": [
                folder.open(name).fingerprint
                for folder in self.folders
                for name in folder.splits()
                if name.partition(".")[0] in folder.parts(split)  # side arrays too, such as train.labels
                and not is_foreign_index(folder, name)
            ]
        }

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        """Return a split's metrics that are not averages, such as F1, from `Scores.predictions` by sample id."""
        return {}

    def results(self, split: Split, predictions: Mapping[int, Any]) -> list[dict[str, Any]] | None:
        """Return the predictions as JSON objects, to save in `SAVE_DIR/results_SPLIT.json` after each validation.

        `predictions` has the criterion's prediction for each sample id. The default returns None, which saves nothing.
        """
        return None

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        """Yield the dicts that `lmkit-predict` prints. By default, each has the prediction for one sample."""
        if type(self).predict_line is not Task.predict_line:
            return self._predict_lines(predictor)
        return self._predict_samples(predictor)

    def predict_line(self, text: str, handle: Any) -> dict[str, Any]:
        """Optional: return the dict that `lmkit-predict` prints for one line of text. `handle` is the loaded model."""
        raise NotImplementedError

    def _predict_samples(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        for _, predictions in predictor.run_in_parts():
            if not predictions:
                name = type(self).__name__
                raise UserError(f"The criterion gives no predictions, so {name} must implement predict().")
            for index in sorted(predictions):
                yield {"id": index, "prediction": predictions[index]}

    def _predict_lines(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        for name, number, text in predictor.lines():
            try:
                yield {"line": number, "text": text} | self.predict_line(text, predictor.handle)
            except UserError as error:
                raise UserError(f"{name}, line {number}: {error}") from None

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """The ids of the special tokens that `encode` puts before a text, and those that it puts after it."""
        return [], [self.dictionary.special("eos")]

    @property
    def separator(self) -> list[int]:
        """The ids of the special tokens between the two texts of a pair."""
        return [self.dictionary.special("eos")] if self.tokenizer.separator is None else self.tokenizer.separator

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text with its special tokens. An end-of-sentence token stands between its lines."""
        eos = self.dictionary.special("eos")
        before, after = self.special_tokens_around
        lines = [token for line in lines_of(text) for token in (eos, *self.tokenizer.encode(line))]
        return before + lines[1:] + after

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, without special tokens. It is the inverse of `encode`."""
        specials, opening = self.dictionary.specials, self.special_tokens_around[0]
        if list(ids[: len(opening)]) == opening:
            ids = ids[len(opening) :]
        eos = specials.get("eos")
        left_out = {specials.get("bos"), specials.get("pad")} - {eos}
        kept = [token for token in ids if token not in left_out]
        if kept[-1:] == [eos]:
            kept.pop()
        return "".join(
            "\n" * len(list(run)) if is_eos else self.tokenizer.decode(list(run))
            for is_eos, run in itertools.groupby(kept, lambda token: token == eos)
        )

    def describe(self, batch: Batch, row: int) -> str:
        """Return sample number `row` of a batch as text, for `lmkit-inspect`. Targets show as `[input→target]`."""
        inputs = batch["net_input"]
        tokens = np.asarray(inputs["src_tokens"][row])
        tokens = tokens[: int(inputs["src_lengths"][row])] if "src_lengths" in inputs else tokens
        words = [self.dictionary[token] for token in tokens.tolist()]
        if "target" not in batch:
            return " ".join(words)
        target = np.asarray(batch["target"][row])
        if self.objective is None or target.ndim != 1:
            return f"{' '.join(words)}\ntarget: {target[target != IGNORE].tolist()}"
        for place in np.flatnonzero(target != IGNORE):
            words[place] = f"[{words[place]}\u2192{self.dictionary[target[place]]}]"
        return " ".join(words)


def lines_of(text: str) -> list[str]:
    """Split a text into lines at LF, CRLF or CR, as preprocessing does. A final line break adds no empty line."""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
