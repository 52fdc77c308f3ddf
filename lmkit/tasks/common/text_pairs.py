"""The base of tasks on labelled texts or pairs of texts, from lmkit's data folders and from fairseq's."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import Dataset, Item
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
    shorten_method: ShortenMethod = option("truncate", "cut the longer text of a sample that is too long, and count it")
    num_classes: int | None = option(None, "for fairseq's folders; checked against the data", min=1)
    init_token: int | None = option(None, "the id before the text (default: the tokenizer's)", min=0)
    separator_token: int | None = option(None, "the id that opens the second text (default: the tokenizer's)", min=0)

    @property
    def is_fairseqs(self) -> bool:
        """Whether the data has a sub-folder for each text, and one for the labels."""
        return bool(self.data) and Path(self.data, "input0").expanduser().is_dir()


class PairTemplate(NamedTuple):
    opening: list[int]
    separator: list[int]
    closing: list[int]


class LabelledTexts(Dataset):
    def __init__(
        self,
        texts: list[IndexedArrays],
        labels: np.ndarray,
        special_tokens_around: PairTemplate,
        longest: int,
        trailing: int,
        most_of_first: int | None,
    ) -> None:
        """`trailing` tokens at the end of each stored text are not part of it."""
        self.texts, self.labels, self.special_tokens_around = texts, labels, special_tokens_around
        self._specials = (
            len(special_tokens_around.opening)
            + len(special_tokens_around.closing)
            + len(special_tokens_around.separator) * (len(texts) - 1)
        )
        self.lengths = np.stack([text.sizes - trailing for text in texts], axis=1).astype(np.int64)
        room, first, second = longest - self._specials, self.lengths[:, 0], self.lengths[:, 1:].sum(1)
        first = np.minimum(first, most_of_first) if most_of_first else first
        first = np.minimum(first, np.maximum(room - second, (room + 1) // 2))  # the longer text gives way
        self.kept = np.stack([first, np.minimum(second, room - first)], axis=1)[:, : len(texts)]

    def __len__(self) -> int:
        return len(self.labels)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return np.maximum(self.kept[indices].sum(1) + self._specials, 1)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        first, *second = (text[index][:kept].tolist() for text, kept in zip(self.texts, self.kept[index], strict=True))
        opening = (
            self.special_tokens_around.opening
            + first
            + (self.special_tokens_around.separator if second else self.special_tokens_around.closing)
        )
        tokens = (opening + second[0] + self.special_tokens_around.closing if second else opening) or [self.pad]
        segments = (np.arange(len(tokens)) >= len(opening)).astype(np.int64)
        return {"src_tokens": tokens, "src_segments": segments, "target": self.labels[index]}


class TextPairsTask(SupervisedTask):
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
        return opening if self.cfg.init_token is None else [self.cfg.init_token], closing

    @property
    def separator(self) -> list[int]:
        return (
            super().separator
            if self.cfg.separator_token is None
            else [*self.special_tokens_around[1], self.cfg.separator_token]
        )

    def labelled(
        self, split: Split, texts: list[IndexedArrays], labels: np.ndarray, most_of_first: int | None = None
    ) -> LabelledTexts:
        cfg, special_tokens_around = (
            self.cfg,
            PairTemplate(self.special_tokens_around[0], self.separator, self.special_tokens_around[1]),
        )
        if {len(text) for text in texts} != {len(labels)}:
            counts = ", ".join(f"{len(text):,} in {text.prefix}" for text in texts)
            raise UserError(f"{split.name} has {len(labels):,} labels, and as texts {counts}. They must be as many.")
        dataset = LabelledTexts(
            texts, labels, special_tokens_around, cfg.tokens_per_sample, int(cfg.is_fairseqs), most_of_first
        )
        dataset.pad, cut = self.dictionary.pad, (dataset.lengths - dataset.kept).sum(1)
        if cut.any():
            found = f"{split.name}: {np.count_nonzero(cut):,} samples are longer than {cfg.tokens_per_sample} tokens"
            if cfg.shorten_method != "truncate":
                raise UserError(f"{found}. Raise --tokens-per-sample, or use --shorten-method truncate.")
            notice(
                f"{found}; truncating leaves out {cut.sum():,} of all "
                f"{dataset.lengths.sum():,} tokens. See --tokens-per-sample."
            )
        return dataset

    def named(self, split: Split, predictions: Mapping[int, Any]) -> Iterator[tuple[str, Any]]:
        """Each prediction with its example's id."""
        ids = None if self.cfg.is_fairseqs else self.folder(split).open(f"{split.name}.id")
        return ((ids.text(index) if ids else str(index), output) for index, output in sorted(predictions.items()))

    def fingerprint(self, split: str) -> dict[str, Any]:
        return super().fingerprint(split) | {
            name: getattr(self.cfg, name) for name in ("init_token", "separator_token")
        }


def read_numbers(path: Path) -> np.ndarray:
    numbers = []
    for line, text in TextFile(path).lines():
        try:
            numbers.append(float(text))
        except ValueError:
            raise UserError(f"{path}, line {line} must hold one number.") from None
    return np.array(numbers)
