"""The base class of tasks on unlabelled text, which finds their corpora, divides them into splits and blends them."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import Dataset
from lmkit.data.datasets.blend import Blend
from lmkit.data.storage.folder import DICTIONARY, DataFolder, shard_paths
from lmkit.data.storage.megatron import DEFAULT_SHARES, DividedCorpus, prefix_of
from lmkit.data.tokenizers import load_tokenizer
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split, Task, TaskConfig


@dataclass
class CorpusConfig(TaskConfig):
    """The options of a `CorpusTask`: where its text comes from, and how long a sample is."""

    tokens_per_sample: int = option(
        128, "the maximum number of tokens in a sample, including special tokens", min=2, aliases=("seq_length",)
    )
    data_path: list[str] = option(
        [], "train on a weighted mix of corpora instead of DATA: WEIGHT PATH WEIGHT PATH ...", many=True
    )
    split: list[float] = option(
        [],
        "for a corpus that has no splits, the shares of its documents for train,valid,test (default: 969,30,1)",
        min=0,
    )
    tokenizer: str | None = option(
        None,
        "the tokenizer that a Megatron corpus was made with: hf:NAME, a vocab.txt or a SentencePiece .model",
        aliases=("vocab_file",),
    )

    def __post_init__(self) -> None:
        if len(self.split) > 3 or (self.split and not sum(self.split)):
            raise UserError("--split takes up to three shares, for train, valid and test, as in 949,50,1.")
        if self.data and self.data_path:
            raise UserError("DATA and --data-path exclude each other. List every corpus in --data-path.")

    @property
    def blend(self) -> list[tuple[float, str]]:
        """The weight and the path of each corpus in `--data-path`. It is empty without that option."""
        words = self.data_path
        if len(words) == 1 and words[0][:1].isdigit():  # the whole list as one quoted string
            words = words[0].split()
        if len(words) == 1:
            return [(1.0, words[0])]
        try:
            pairs = [(float(weight), path) for weight, path in zip(words[::2], words[1::2], strict=True)]
        except ValueError:
            pairs = None
        if pairs is None or not all(0 < weight < np.inf for weight, _ in pairs):
            raise UserError("--data-path takes a weight above 0 before each path, as in 0.7 wiki 0.3 books.")
        return pairs


class CorpusTask(Task):
    """The base class of tasks on unlabelled text. A subclass implements `load_dataset` for a single corpus.

    The text may be a data folder, a Megatron corpus, data shards (`a:b:c`, one for each epoch), or a weighted blend.
    The arguments are those of `Task`.
    """

    cfg: CorpusConfig

    @classmethod
    def open_folders(cls, cfg: CorpusConfig) -> list[DataFolder]:
        if not cfg.data and not cfg.data_path:
            return super().open_folders(cfg)
        tokenizer = functools.partial(load_tokenizer, cfg.tokenizer) if cfg.tokenizer else None
        folders: list[DataFolder] = []
        for path in _paths(cfg):
            prefix = prefix_of(path)
            if cfg.split and not prefix and DataFolder(path).splits() == ["train"]:
                prefix = DataFolder(path).open("train").prefix
            shares = tuple(cfg.split) or DEFAULT_SHARES
            folders.append(DividedCorpus(prefix, shares, tokenizer) if prefix else DataFolder(path))
        return folders

    @classmethod
    def offer_tokenizer(cls, cfg: CorpusConfig, source: str) -> None:
        prefix = prefix_of(_paths(cfg)[0]) if cfg.data or cfg.data_path else None
        if prefix and not cfg.tokenizer and not (prefix.parent / DICTIONARY).exists():
            cfg.tokenizer = source

    @classmethod
    def setup(cls, cfg: CorpusConfig) -> Self:
        task = super().setup(cfg)
        first = task.folders[0]
        if cfg.tokenizer and not isinstance(first, DividedCorpus):
            if difference := first.tokenizer().dictionary.difference(load_tokenizer(cfg.tokenizer).dictionary):
                raise UserError(
                    f"{first.path} has its own tokenizer, and --tokenizer differs: {difference}. Drop the flag."
                )
        for folder in task.folders:
            if cfg.split and not isinstance(folder, DividedCorpus):
                notice(f"--split changes nothing for {folder.path}, which has its own: {', '.join(folder.splits())}.")
        task.changes_each_epoch = task.changes_each_epoch or len(cfg.blend) > 1
        return task

    @property
    def shards(self) -> int:
        return 1 if self.cfg.data_path else super().shards

    def folder(self, split: Split) -> DataFolder:
        return self.folders[split.source] if self.cfg.data_path else super().folder(split)

    @property
    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample

    def dataset(self, split: Split) -> Dataset:
        """Return the dataset of a split. For `--data-path`, it blends what `load_dataset` gives for each corpus.

        Args:
            split: The split. Outside training, the blend has each sample once, whatever the weights.
        """
        weights = [weight for weight, _ in self.cfg.blend]
        if len(weights) < 2:
            return self.load_dataset(split)
        parts = [self.load_dataset(dataclasses.replace(split, source=number)) for number in range(len(weights))]
        for (weight, path), part in zip(self.cfg.blend, parts, strict=True):
            if not len(part):
                raise UserError(f"{path} gives no samples for {split.name}. Take it out of --data-path.")
            if split.training:
                passes = weight / sum(weights) * sum(map(len, parts)) / len(part)
                notice(
                    f"{path}: {len(part):,} samples, {weight / sum(weights):.0%} of the blend, {passes:.2f} "
                    "passes an epoch."
                )
        return Blend(parts, weights if split.training else None, split.seed, split.epoch)

    def fingerprint(self, split: str) -> dict[str, Any]:
        options = {
            "tokens_per_sample": self.cfg.tokens_per_sample,
            "data_path": [weight for weight, _ in self.cfg.blend],
        }
        return super().fingerprint(split) | options


def _paths(cfg: CorpusConfig) -> list[str]:
    """Return the paths of the corpora: those in `--data-path`, or else those in the command's DATA argument."""
    if cfg.blend:
        return [path for _, path in cfg.blend]
    return [cfg.data] if prefix_of(cfg.data) else shard_paths(cfg.data)
