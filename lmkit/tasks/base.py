"""The task contract."""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
    data: str = option("", "the data folder; a:b:c gives one shard for each epoch")


@dataclass(frozen=True)
class Split:
    """What `Task.load_dataset` is asked for."""

    name: str
    training: bool = False
    epoch: int = 1  # picks the shard; always 1 outside training
    combine: bool = False  # take name1, name2, ... too
    seed: int = 1  # for a dataset that is drawn anew in each epoch
    source: int = 0  # which corpus of a blend


class Predictor(Protocol):
    """What `Task.predict` works with."""

    handle: Any  # as from `lmkit.load`
    options: Any  # the command's values of the task's `preprocess_config`

    def lines(self) -> Iterator[tuple[str, int, str]]:
        """The file, the number and the text of each line of the input."""

    def run(self) -> tuple[Split, dict[int, Any]]:
        """Preprocess the input as a split, and give the criterion's predictions for it by sample id."""

    def run_in_parts(self) -> Iterator[tuple[Split, dict[int, Any]]]:
        """Do what `run` does for some thousand consecutive samples at a time, so that memory stays flat."""


class Task(KeepsOldNames, abc.ABC):
    """The base of objectives. Implement `load_dataset(split)`."""

    objective: ClassVar[str | None] = None  # "masked" or "causal" if it suits only such models and criterions
    preprocess_config: ClassVar[type[FilesConfig]] = PreprocessConfig  # its fields become flags
    heads = Heads()  # what a built-in model gets on top of its stack
    changes_each_epoch = False  # whether `load_dataset` must be called again for every epoch
    default_epochs = 0  # the length of a run without a limit, if it is counted in epochs
    pretrained_arch: ClassVar[str | None] = None  # as if typed with --finetune-from-model: it may make a model long
    fine_tuning_rate = 0.1  # the default --lr from a pretrained model, as a share of that from scratch
    goal: tuple[str, bool] = ("loss", False)  # the default --best-checkpoint-metric, and whether higher is better
    higher_is_better: tuple[str, ...] = (  # the ends of the names of other such figures
        *("accuracy", "f1", "exact_match", "mcc", "pearson", "spearman", "precision", "recall"),
    )
    _renamed: ClassVar = {"frame": "special_tokens_around"}

    def __init__(self, cfg: Any, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        """Read no data here: a task is also made from a checkpoint, which has the tokenizer and assets."""
        self.cfg, self.tokenizer, self.assets = cfg, tokenizer, dict(assets)
        self.dictionary = tokenizer.dictionary

    @classmethod
    def preprocess(cls, cfg: Any, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        """Write the data folder. By default, each line of text becomes one sequence of ids."""
        binarize(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        """The task for the folder `cfg.data`."""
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
        if not cfg.data:
            raise UserError("DATA is required: name a folder that lmkit-preprocess or fairseq-preprocess wrote.")
        return [DataFolder(path) for path in shard_paths(cfg.data)]

    @classmethod
    def offer_tokenizer(cls, cfg: Any, source: str) -> None:
        """Before `setup`: the command has a model, whose tokenizer may serve data that has none."""

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """After `setup`: the assets of the command's model, which is evaluated `exactly` or trained further."""

    def pretrained_ids(self, dictionary: Dictionary) -> Sequence[int] | None:
        """To fine-tune a model of another dictionary: for each of our ids, the id whose embedding it takes there."""
        return None

    @property
    def folders(self) -> list[DataFolder]:
        return self.open_folders(self.cfg)

    @property
    def shards(self) -> int:
        """How many training sets take turns, one in each epoch."""
        return len(shard_paths(self.cfg.data))

    def parts(self, split: str) -> list[str]:
        """The names that `Split.combine` joins: `split`, `split1`, `split2`, ..."""
        return self.folders[0].parts(split)

    def folder(self, split: Split) -> DataFolder:
        """The shard of this split. Validation always reads the first."""
        folders = self.folders
        return folders[(split.epoch - 1) % len(folders)]

    @property
    def max_positions(self) -> int | None:
        """The most tokens of a sample, if the task limits them."""
        return None

    def build_model(self, build: Callable[[], Any]) -> Any:
        """`build` makes the model of `--arch`. A task may change or wrap it."""
        return build()

    def begin_update(self, updates: int) -> None:
        """Called before each update, with the number of updates so far."""

    def score(self, criterion: Any, model: Any, batch: Batch) -> Scores:
        """One pass over a batch, in training and in evaluation."""
        scores: Scores = criterion(model, batch)
        return scores

    @abc.abstractmethod
    def load_dataset(self, split: Split) -> Dataset: ...

    def dataset(self, split: Split) -> Dataset:
        """What the framework asks for."""
        return self.load_dataset(split)

    def fingerprint(self, split: str) -> dict[str, Any]:
        """What decides which samples a split has. A run resumes only if this is unchanged."""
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
        """Figures that are no means, such as F1, from the criterion's predictions by sample id."""
        return {}

    def results(self, split: Split, predictions: Mapping[int, Any]) -> list[dict[str, Any]] | None:
        """Rows for `SAVE_DIR/results_SPLIT.json`, which then holds the latest validation with its figures."""
        return None

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        """The rows of `lmkit-predict`. By default, the criterion's prediction for each sample."""
        if type(self).predict_line is not Task.predict_line:
            return self._predict_lines(predictor)
        return self._predict_samples(predictor)

    def predict_line(self, text: str, handle: Any) -> dict[str, Any]:
        """Implement this if each line of `lmkit-predict`'s input is to get a row of its own."""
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
        """The special ids that `encode` puts before and after a text."""
        return [], [self.dictionary.special("eos")]

    @property
    def separator(self) -> list[int]:
        """The special ids between the two texts of a pair."""
        return [self.dictionary.special("eos")] if self.tokenizer.separator is None else self.tokenizer.separator

    def encode(self, text: str) -> list[int]:
        """The ids of a text as the model takes it. The end-of-sentence token stands between its lines."""
        eos = self.dictionary.special("eos")
        lines = [token for line in lines_of(text) for token in (eos, *self.tokenizer.encode(line))]
        return self.special_tokens_around[0] + lines[1:] + self.special_tokens_around[1]

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`."""
        specials, opening = self.dictionary.specials, self.special_tokens_around[0]
        ids = ids[len(opening) :] if list(ids[: len(opening)]) == opening else ids
        silent = {specials.get(role) for role in ("bos", "pad")} - {specials.get("eos")}
        lines = itertools.groupby((token for token in ids if token not in silent), lambda t: t == specials.get("eos"))
        parts = [[None] * len(list(run)) if ends else [self.tokenizer.decode(list(run))] for ends, run in lines]
        texts = list(itertools.chain(*parts))
        return "".join("\n" if text is None else text for text in texts[: len(texts) - (texts[-1:] == [None])])

    def describe(self, batch: Batch, row: int) -> str:
        """One sample of a batch, readably, for `lmkit-inspect`. A target stands as `[input→target]`."""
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
    """The lines that preprocessing would find in the text."""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
