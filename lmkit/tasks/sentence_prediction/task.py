"""Classifying a text or a pair of texts, or predicting a number for it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE, Batch, Dataset, Subset
from lmkit.data.storage.folder import DataFolder
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.models.heads import LABELS, Heads
from lmkit.models.inherited import MULTI_LABEL, PROBLEM_TYPE, REGRESSION, problem_type
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.scoring import classification_metrics, regression_metrics
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS
from lmkit.tasks.common.text_pairs import TextPairsConfig, TextPairsTask, read_numbers
from lmkit.tasks.sentence_prediction.reader import SentenceDataConfig, preprocess_sentences


@dataclass
class SentencePredictionConfig(TextPairsConfig):
    """The options of the task `sentence_prediction`."""

    regression_target: bool = option(
        False, "for a data folder in fairseq's GLUE layout: read the labels as numbers, and train a regression"
    )


@register_task(
    "sentence_prediction",
    dataclass=SentencePredictionConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_prediction"},
)
class SentencePredictionTask(TextPairsTask):
    """Classify a text or a pair of texts, or predict a number for it."""

    cfg: SentencePredictionConfig
    preprocess_config = SentenceDataConfig

    def __init__(self, cfg: SentencePredictionConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self._renumbered: np.ndarray | None = None  # for each class of the data, the index of that class in the model
        self._use_classes(json.loads(self.assets.get(LABELS, b"[]")))

    def _use_classes(self, names: list[str]) -> None:
        """Set the names of the classes. A single name means a regression."""
        self.classes, self.heads = names, Heads(classes=len(names), vocabulary=False)
        self.goal = ("pearson" if len(names) == 1 else "accuracy", True)
        if names:
            self.assets[LABELS] = json.dumps(names).encode()

    @classmethod
    def preprocess(cls, cfg: SentenceDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_sentences(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: SentencePredictionConfig) -> Self:
        task = super().setup(cfg)
        if cfg.is_fairseqs and (cfg.regression_target or any(Path(cfg.data, "label").glob("*.label"))):
            task._use_classes(["score"])
        elif cfg.is_fairseqs:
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
        return task

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Match the data's classes to those of a trained classifier by name, keeping the classifier's order."""
        model_classes = json.loads(assets.get(LABELS, b"[]"))
        _check_problem_type(problem_type(assets, len(model_classes)), len(model_classes), source, exactly)
        in_data, in_model = [name.casefold() for name in self.classes], [name.casefold() for name in model_classes]
        is_classification = len(in_data) > 1
        names_match = set(in_data) <= set(in_model) if exactly else set(in_data) == set(in_model)
        if is_classification and names_match:
            self._renumbered = np.array([in_model.index(name) for name in in_data])
            self._use_classes(model_classes)
        elif exactly and model_classes:
            if len(in_model) != len(in_data) or (is_classification and set(in_data) & set(in_model)):
                raise UserError(
                    f"{source} has the classes {', '.join(model_classes)}, and the data {', '.join(self.classes)}."
                )
            if is_classification:
                pairs = (f"{ours} as {theirs}" for ours, theirs in zip(self.classes, model_classes, strict=True))
                notice(f"Classes are matched by order: {', '.join(pairs)}.")

    def load_dataset(self, split: Split) -> Dataset:
        cfg, size, folder = self.cfg, len(self.dictionary), self.folder(split)
        if cfg.is_fairseqs:
            texts = [each.open(split.name, size) for each in self.folders]
        else:
            texts = [folder.open(split.name, size)]
            if folder.has(f"{split.name}.pair"):
                texts.append(folder.open(f"{split.name}.pair", size))
        dataset = self.labelled(split, texts, self._labels(split, len(texts[0])))
        self.report_truncation(split, dataset.lengths.sum(1), dataset.kept.sum(1))
        chosen = self.chosen_examples(len(dataset), split)
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    def _labels(self, split: Split, count: int) -> np.ndarray:
        """Return the labels of the split's `count` examples. An unlabelled one has IGNORE, or NaN in a regression."""
        if not self.cfg.is_fairseqs:
            stored = self.folder(split).open(f"{split.name}.label")
            labels = stored.read(0, stored.total)
        elif len(self.classes) == 1:
            return read_numbers(Path(self.cfg.data, "label", f"{split.name}.label").expanduser())
        elif not (folder := DataFolder(Path(self.cfg.data, "label"))).has(split.name):
            return np.full(count, IGNORE)
        else:
            stored = folder.open(split.name)
            labels = np.array([stored[index][0] - 4 for index in range(len(stored))])  # after fairseq's 4 special ids
            if len(unknown := np.flatnonzero(labels < 0)):
                raise UserError(f"{stored.prefix}: the example {unknown[0]} has a label that the training data lacks.")
        if self._renumbered is None:
            return labels
        return np.where(labels < 0, IGNORE, self._renumbered[labels.clip(0)])

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        labels = self._labels(split, len(predictions))[list(predictions)]
        outputs = np.array(list(predictions.values()))
        if len(self.classes) == 1:
            has_label = ~np.isnan(labels)
            return regression_metrics(labels[has_label], outputs[has_label, 0])
        positive = next((self.classes.index(name) for name in ("1", "true") if name in self.classes), 1)
        has_label = labels >= 0
        return classification_metrics(labels[has_label], outputs[has_label].argmax(1), len(self.classes), positive)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        if len(self.classes) == 1 and self.assets.get(PROBLEM_TYPE) == b"":
            notice(
                "This model names no problem_type. Its scores are raw, and transformers' pipeline gives their sigmoid."
            )
        for split, predictions in predictor.run_in_parts():
            for name, output in self.with_ids(split, predictions):
                yield {"id": name} | self._prediction(output)

    def _prediction(self, output: list[float]) -> dict[str, Any]:
        """Return what `lmkit-predict` prints for one example: its label and class probabilities, or its score."""
        names = self.classes or list(map(str, range(len(output))))
        by_name = dict(zip(names, output, strict=True))
        problem = problem_type(self.assets, len(output))
        if problem == REGRESSION:
            return {"score": output[0]} if len(output) == 1 else {"scores": by_name}
        row: dict[str, Any] = {"label": names[int(np.argmax(output))]}
        if problem == MULTI_LABEL:
            row["labels"] = [name for name, probability in zip(names, output, strict=True) if probability > 0.5]
        return row | {"probabilities": by_name}

    def describe(self, batch: Batch, row: int) -> str:
        label = batch["target"][row]
        if len(self.classes) > 1:
            label = self.classes[label] if label >= 0 else "none"
        return f"{super().describe({'net_input': batch['net_input']}, row)}\nlabel: {label}"


def _check_problem_type(problem: str, outputs: int, source: str, exactly: bool) -> None:
    """Refuse to evaluate a model that predicts several labels for a text, and warn before fine-tuning it."""
    if problem != MULTI_LABEL and (problem != REGRESSION or outputs == 1):
        return
    kind = "a multi-label classifier" if problem == MULTI_LABEL else f"a regression of {outputs} numbers"
    found = f"{source} is {kind} (problem_type = {problem}), and the data has one label for each text"
    if exactly:
        raise UserError(f"{found}, so its scores would mean nothing. Use lmkit-predict for its predictions.")
    warn(f"{found}. The fine-tuned model will predict one label for each text.")
