"""Classifying a text or a pair of texts, or predicting a number for it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lmkit.config import option
from lmkit.data.blocks import ShortenMethod
from lmkit.data.dataset import IGNORE, Batch, Dataset, Item, Subset
from lmkit.data.folder import DataFolder
from lmkit.data.folder_writer import FolderWriter
from lmkit.data.indexed import IndexedArrays
from lmkit.data.text import TextFile
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.heads import LABELS, Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.scoring import class_figures, regression_figures
from lmkit.tasks.sentence_data import SentenceDataConfig, preprocess_sentences
from lmkit.tasks.supervised import FINE_TUNING_DEFAULTS, SupervisedConfig, SupervisedTask

_GLUE_TEXTS = ("input0", "input1")


@dataclass
class SentencePredictionConfig(SupervisedConfig):
    shorten_method: ShortenMethod = option("truncate", "cut the longer text of a sample that is too long, and count it")
    num_classes: int | None = option(None, "for fairseq's GLUE folders; checked against the data", min=1)
    regression_target: bool = option(False, "for fairseq's GLUE folders: the labels are numbers")
    init_token: int | None = option(None, "the id before the text (default: the tokenizer's)", min=0)
    separator_token: int | None = option(None, "the id that opens the second text (default: the tokenizer's)", min=0)


class Frame(NamedTuple):
    opening: list[int]
    separator: list[int]
    closing: list[int]


class LabelledTexts(Dataset):
    def __init__(
        self, texts: list[IndexedArrays], labels: np.ndarray, frame: Frame, longest: int, trailing: int
    ) -> None:
        """`trailing` tokens at the end of each stored text are not part of it."""
        self.texts, self.labels, self.frame = texts, labels, frame
        self._specials = len(frame.opening) + len(frame.closing) + len(frame.separator) * (len(texts) - 1)
        self.lengths = np.stack([text.sizes - trailing for text in texts], axis=1).astype(np.int64)
        room, first, second = longest - self._specials, self.lengths[:, 0], self.lengths[:, 1:].sum(1)
        first = np.minimum(first, np.maximum(room - second, (room + 1) // 2))  # the longer text gives way
        self.kept = np.stack([first, np.minimum(second, room - first)], axis=1)[:, : len(texts)]

    def __len__(self) -> int:
        return len(self.labels)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return np.maximum(self.kept[indices].sum(1) + self._specials, 1)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        first, *second = (text[index][:kept].tolist() for text, kept in zip(self.texts, self.kept[index], strict=True))
        opening = self.frame.opening + first + (self.frame.separator if second else self.frame.closing)
        tokens = (opening + second[0] + self.frame.closing if second else opening) or [self.pad]
        segments = (np.arange(len(tokens)) >= len(opening)).astype(np.int64)
        return {"src_tokens": tokens, "src_segments": segments, "target": self.labels[index]}


@register_task(
    "sentence_prediction",
    dataclass=SentencePredictionConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_prediction"},
)
class SentencePredictionTask(SupervisedTask):
    cfg: SentencePredictionConfig
    preprocess_config = SentenceDataConfig

    def __init__(self, cfg: SentencePredictionConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self._renumbered: np.ndarray | None = None  # the model's class for each of the data's
        self._use_classes(json.loads(self.assets.get(LABELS, b"[]")))

    def _use_classes(self, names: list[str]) -> None:
        self.classes, self.heads = names, Heads(classes=len(names), vocabulary=False)
        self.goal = ("pearson" if len(names) == 1 else "accuracy", True)
        if names:
            self.assets[LABELS] = json.dumps(names).encode()

    @classmethod
    def preprocess(cls, cfg: SentenceDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_sentences(cfg, make_tokenizer, out)

    @classmethod
    def open_folders(cls, cfg: SentencePredictionConfig) -> list[DataFolder]:
        if not _is_glue(cfg):
            return super().open_folders(cfg)
        return [DataFolder(Path(cfg.data, name)) for name in _GLUE_TEXTS if Path(cfg.data, name).expanduser().is_dir()]

    @classmethod
    def setup(cls, cfg: SentencePredictionConfig) -> Self:
        task = super().setup(cfg)
        if _is_glue(cfg) and (cfg.regression_target or any(Path(cfg.data, "label").glob("*.label"))):
            task._use_classes(["score"])
        elif _is_glue(cfg):
            symbols = DataFolder(Path(cfg.data, "label")).tokenizer().dictionary.symbols[4:]
            task._use_classes([symbol for symbol in symbols if not symbol.startswith("madeupword")])
        if not task.classes:
            raise UserError(f"{cfg.data} has no labels. Make it with lmkit-preprocess --task sentence_prediction.")
        if cfg.num_classes not in (None, len(task.classes)):
            raise UserError(
                f"--num-classes is {cfg.num_classes}, and {cfg.data} has {len(task.classes)}. Drop the flag."
            )
        if cfg.regression_target and len(task.classes) > 1:
            raise UserError(f"{cfg.data} has classes. For numbers, give --regression-target to lmkit-preprocess.")
        if max(cfg.init_token or 0, cfg.separator_token or 0) >= len(task.dictionary):
            raise UserError(f"--init-token and --separator-token must be ids below {len(task.dictionary)}.")
        return task

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """A classifier keeps the order of its classes."""
        theirs, ours = json.loads(assets.get(LABELS, b"[]")), [name.casefold() for name in self.classes]
        folded = [name.casefold() for name in theirs]
        if len(ours) > 1 and (set(ours) == set(folded) or (exactly and set(ours) < set(folded))):
            self._renumbered = np.array([folded.index(name) for name in ours])
            self._use_classes(theirs)
        elif exactly and theirs and (len(theirs) != len(ours) or (len(ours) > 1 and set(ours) & set(folded))):
            raise UserError(f"{source} has the classes {', '.join(theirs)}, and the data {', '.join(self.classes)}.")
        elif exactly and len(theirs) > 1:
            notice(
                f"Classes are matched by order: {', '.join(map(' as '.join, zip(self.classes, theirs, strict=True)))}."
            )

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        opening, closing = super().frame
        return opening if self.cfg.init_token is None else [self.cfg.init_token], closing

    @property
    def separator(self) -> list[int]:
        return super().separator if self.cfg.separator_token is None else [*self.frame[1], self.cfg.separator_token]

    def load_dataset(self, split: Split) -> Dataset:
        cfg, size, folder = self.cfg, len(self.dictionary), self.folder(split)
        if _is_glue(cfg):
            texts = [each.open(split.name, size) for each in self.folders]
        else:
            texts = [
                folder.open(name, size)
                for name in (split.name, f"{split.name}.pair")
                if name == split.name or folder.has(name)
            ]
        labels = self._labels(split, len(texts[0]))
        if {len(text) for text in texts} != {len(labels)}:
            counts = ", ".join(f"{len(text):,} in {text.prefix}" for text in texts)
            raise UserError(f"{split.name} has {len(labels):,} labels, and as texts {counts}. They must be as many.")
        frame = Frame(self.frame[0], self.separator, self.frame[1])
        dataset = LabelledTexts(texts, labels, frame, cfg.tokens_per_sample, trailing=int(_is_glue(cfg)))
        dataset.pad, cut = self.dictionary.pad, (dataset.lengths - dataset.kept).sum(1)
        if cut.any():
            found = f"{split.name}: {np.count_nonzero(cut):,} samples are longer than {cfg.tokens_per_sample} tokens"
            if cfg.shorten_method != "truncate":
                raise UserError(f"{found}. Raise --tokens-per-sample, or use --shorten-method truncate.")
            notice(f"{found}; truncating leaves out {cut.sum():,} of all {dataset.lengths.sum():,} tokens.")
        chosen = self.chosen_examples(len(dataset), split)
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    def _labels(self, split: Split, count: int) -> np.ndarray:
        if not _is_glue(self.cfg):
            stored = self.folder(split).open(f"{split.name}.label")
            labels = stored.read(0, stored.total)
        elif len(self.classes) == 1:
            return _read_numbers(Path(self.cfg.data, "label", f"{split.name}.label").expanduser())
        elif not (folder := DataFolder(Path(self.cfg.data, "label"))).has(split.name):
            return np.full(count, IGNORE)
        else:
            stored = folder.open(split.name)
            labels = np.array([stored[index][0] - 4 for index in range(len(stored))])
            if len(unknown := np.flatnonzero(labels < 0)):
                raise UserError(f"{stored.prefix}: the example {unknown[0]} has a label that the training data lacks.")
        return labels if self._renumbered is None else np.where(labels < 0, IGNORE, self._renumbered[labels.clip(0)])

    def fingerprint(self, split: str) -> dict[str, Any]:
        return super().fingerprint(split) | {
            "init_token": self.cfg.init_token,
            "separator_token": self.cfg.separator_token,
        }

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        labels = self._labels(split, len(predictions))[list(predictions)]
        outputs = np.array(list(predictions.values()))
        if len(self.classes) == 1:
            return regression_figures(labels[~np.isnan(labels)], outputs[~np.isnan(labels), 0])
        positive = next((self.classes.index(name) for name in ("1", "true") if name in self.classes), 1)
        return class_figures(labels[labels >= 0], outputs[labels >= 0].argmax(1), len(self.classes), positive)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        split, predictions = predictor.run()
        ids = None if _is_glue(self.cfg) else self.folder(split).open(f"{split.name}.id")
        for index, output in sorted(predictions.items()):
            row, names = (
                {"id": ids.text(index) if ids else str(index)},
                self.classes or list(map(str, range(len(output)))),
            )
            if len(output) == 1:
                yield row | {"score": output[0]}
            else:
                yield row | {
                    "label": names[int(np.argmax(output))],
                    "probabilities": dict(zip(names, output, strict=True)),
                }

    def describe(self, batch: Batch, row: int) -> str:
        label = batch["target"][row]
        shown = label if len(self.classes) == 1 else self.classes[label] if label >= 0 else "none"
        return f"{super().describe({'net_input': batch['net_input']}, row)}\nlabel: {shown}"


def _is_glue(cfg: SentencePredictionConfig) -> bool:
    """Whether the data is one of fairseq's folders, with a sub-folder for each text and for the labels."""
    return bool(cfg.data) and Path(cfg.data, _GLUE_TEXTS[0]).expanduser().is_dir()


def _read_numbers(path: Path) -> np.ndarray:
    numbers = []
    for line, text in TextFile(path).lines():
        try:
            numbers.append(float(text))
        except ValueError:
            raise UserError(f"{path}, line {line} must hold one number.") from None
    return np.array(numbers)
