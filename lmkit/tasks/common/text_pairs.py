"""The base class of tasks on labelled texts or pairs of texts, stored in lmkit's data folders or in fairseq's."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE, Dataset, Item
from lmkit.data.datasets.blocks import ShortenMethod
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder import DataFolder
from lmkit.data.storage.indexed import IndexedArrays
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split
from lmkit.tasks.common.supervised import SupervisedConfig, SupervisedTask


@dataclass
class TextPairsConfig(SupervisedConfig):
    """The options that `sentence_prediction` and `sentence_ranking` share."""

    shorten_method: ShortenMethod = option(
        "truncate",
        "what to do with a sample that is too long: truncate cuts the end of its longer text; none and random_crop "
        "stop with an error",
    )
    num_classes: int | None = option(
        None,
        "the number of classes or choices, for compatibility with fairseq; it is only checked against the data",
        min=1,
    )
    init_token: int | None = option(
        None, "the id of the token before the first text (default: the tokenizer's own)", min=0
    )
    separator_token: int | None = option(
        None, "the id of the token before the second text of a pair (default: the tokenizer's own)", min=0
    )

    @property
    def is_fairseqs(self) -> bool:
        """Whether the data has fairseq's layout: the sub-folders `input0`, `input1`, ... for texts, and `label`."""
        return bool(self.data) and Path(self.data, "input0").expanduser().is_dir()


class PairTemplate(NamedTuple):
    """The special ids before the first text, between the two texts, and after the last text."""

    opening: list[int]
    separator: list[int]
    closing: list[int]


class LabelSets:
    """Each sample's set of labels. An item has a 0 or a 1 for each class, or only NaN if the sample is not labelled.

    Args:
        stored: The ids of each sample's labels, or `IGNORE` alone.
        positions: For each id, its position in an item, [ids].
        classes: The length of an item.
    """

    def __init__(self, stored: IndexedArrays, positions: np.ndarray, classes: int) -> None:
        self._stored, self._positions, self._classes = stored, positions, classes

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> np.ndarray:
        ids = self._stored[index]
        if len(ids) and ids[0] == IGNORE:
            return np.full(self._classes, np.nan, np.float32)
        marks = np.zeros(self._classes, np.float32)
        marks[self._positions[ids]] = 1
        return marks


class LabelledTexts(Dataset):
    """One sample for each labelled text or pair of texts, with special tokens, and truncated to fit.

    Args:
        texts: The token ids of the first texts, and for pairs also those of the second texts.
        labels: Each sample's class or number, [samples], or its set of labels.
        template: The special tokens to put around and between the texts.
        max_length: The most tokens of a sample, special tokens included.
        trailing: The number of tokens to drop from the end of each stored text, such as fairseq's end token.
        text_limits: The most tokens of the first text and of the second. None sets no limit of its own.

    Attributes:
        lengths: Each text's tokens before truncation, [samples, texts].
        kept: Each text's tokens after truncation, [samples, texts].
    """

    def __init__(
        self,
        texts: list[IndexedArrays],
        labels: np.ndarray | LabelSets,
        template: PairTemplate,
        max_length: int,
        trailing: int,
        text_limits: tuple[int | None, int | None],
    ) -> None:
        self.texts, self.labels, self.template = texts, labels, template
        self._specials = len(template.opening) + len(template.closing)
        if len(texts) == 2:
            self._specials += len(template.separator)
        self.lengths = np.stack([text.sizes - trailing for text in texts], axis=1).astype(np.int64)
        room = max_length - self._specials
        first = self.lengths[:, 0].clip(0, text_limits[0])
        second = self.lengths[:, 1:].sum(1).clip(0, text_limits[1])
        first = np.minimum(first, np.maximum(room - second, (room + 1) // 2))  # the longer text is truncated first
        self.kept = np.stack([first, np.minimum(second, room - first)], axis=1)[:, : len(texts)]

    def __len__(self) -> int:
        return len(self.labels)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return np.maximum(self.kept[indices].sum(1) + self._specials, 1)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        texts = [text[index][:kept].tolist() for text, kept in zip(self.texts, self.kept[index], strict=True)]
        opening, separator, closing = self.template
        if len(texts) == 2:
            first_segment, second_segment = opening + texts[0] + separator, texts[1] + closing
        else:
            first_segment, second_segment = opening + texts[0] + closing, []
        tokens = np.array(first_segment + second_segment or [self.pad], np.int64)  # a sample is never empty
        segments = (np.arange(len(tokens)) >= len(first_segment)).astype(np.int64)
        return {"src_tokens": tokens, "src_segments": segments, "target": self.labels[index]}


class TextPairsTask(SupervisedTask):
    """The base class of tasks whose samples are a labelled text or a labelled pair of texts."""

    cfg: TextPairsConfig

    @classmethod
    def open_folders(cls, cfg: TextPairsConfig) -> list[DataFolder]:
        if not cfg.is_fairseqs:
            return super().open_folders(cfg)
        paths = (Path(cfg.data, f"input{number}").expanduser() for number in itertools.count())
        return [DataFolder(path) for path in itertools.takewhile(Path.is_dir, paths)]

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        task = super().setup(cfg)
        if max(cfg.init_token or 0, cfg.separator_token or 0) >= len(task.dictionary):
            raise UserError(f"--init-token and --separator-token must be ids below {len(task.dictionary)}.")
        return task

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        opening, closing = super().special_tokens_around
        if self.cfg.init_token is not None:
            opening = [self.cfg.init_token]
        return opening, closing

    @property
    def separator(self) -> list[int]:
        if self.cfg.separator_token is None:
            return super().separator
        closing = self.special_tokens_around[1]
        return [*closing, self.cfg.separator_token]

    @property
    def fairseq_labels(self) -> Path:
        """The sub-folder that holds the labels, in fairseq's layout."""
        return Path(self.cfg.data, "label").expanduser()

    def labelled(
        self,
        split: Split,
        texts: list[IndexedArrays],
        labels: np.ndarray | LabelSets,
        text_limits: tuple[int | None, int | None] = (None, None),
    ) -> LabelledTexts:
        """Return the dataset of these texts and labels, with this task's special tokens. See `LabelledTexts`."""
        if {len(text) for text in texts} != {len(labels)}:
            counts = ", ".join(f"{len(text):,} in {text.prefix}" for text in texts)
            raise UserError(f"{split.name} has {len(labels):,} labels, and as texts {counts}. They must be as many.")
        opening, closing = self.special_tokens_around
        template = PairTemplate(opening, self.separator, closing)
        trailing = 1 if self.cfg.is_fairseqs else 0  # fairseq stores an end token after each text
        dataset = LabelledTexts(texts, labels, template, self.cfg.tokens_per_sample, trailing, text_limits)
        dataset.pad = self.dictionary.pad
        return dataset

    def report_truncation(self, split: Split, lengths: np.ndarray, kept: np.ndarray, other_limit: str = "") -> None:
        """Say how many samples and tokens are truncated, or raise a `UserError` if --shorten-method forbids that.

        Args:
            split: The split, for its name.
            lengths: Each sample's tokens before truncation, [samples].
            kept: Each sample's tokens after truncation, [samples].
            other_limit: Words that name a limit besides --tokens-per-sample, for the message.
        """
        cfg, cut = self.cfg, lengths - kept
        if not cut.any():
            return
        found = f"{split.name}: {np.count_nonzero(cut):,} samples are longer than {cfg.tokens_per_sample} tokens"
        found += other_limit
        if cfg.shorten_method != "truncate":
            raise UserError(f"{found}. Raise --tokens-per-sample, or use --shorten-method truncate.")
        notice(
            f"{found}; truncating leaves out {cut.sum():,} of all {lengths.sum():,} tokens. See --tokens-per-sample."
        )

    def with_ids(self, split: Split, predictions: Mapping[int, Any]) -> Iterator[tuple[str, Any]]:
        """Yield each example's id from the input file, or else its number, with its prediction, in order."""
        ids = None if self.cfg.is_fairseqs else self.folder(split).open(f"{split.name}.id")
        return ((ids.text(index) if ids else str(index), output) for index, output in sorted(predictions.items()))

    def fingerprint(self, split: str) -> dict[str, Any]:
        return super().fingerprint(split) | {
            name: getattr(self.cfg, name) for name in ("init_token", "separator_token")
        }


def read_numbers(path: Path) -> np.ndarray:
    """Read a file that has one number on each line, as fairseq's `.label` files do."""
    if not path.is_file():
        raise UserError(f"{path} is missing. Write the label of each example there, one number on each line.")
    numbers = []
    for line, text in TextFile(path).lines():
        try:
            numbers.append(float(text))
        except ValueError:
            raise UserError(f"{path}, line {line} must hold one number.") from None
    return np.array(numbers)
