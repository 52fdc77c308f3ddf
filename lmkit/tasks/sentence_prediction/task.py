"""Classifying a text or a pair of texts, or predicting a number for it."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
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
from lmkit.tasks.common.scoring import classification_metrics, multi_label_metrics, regression_metrics
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS
from lmkit.tasks.common.text_pairs import LabelSets, TextPairsConfig, TextPairsTask, read_numbers
from lmkit.tasks.sentence_prediction.labels import REGRESSION_CLASSES
from lmkit.tasks.sentence_prediction.reader import SentenceDataConfig, preprocess_sentences

DEFAULT_THRESHOLD = 0.5


@dataclass
class SentencePredictionConfig(TextPairsConfig):
    """The options of the task `sentence_prediction`."""

    regression_target: bool = option(
        False, "for a data folder in fairseq's GLUE layout: read the labels as numbers, and train a regression"
    )
    _: KW_ONLY
    multi_label: bool = option(
        False, "require data that lmkit-preprocess --multi-label has made; such data is recognised without this flag"
    )
    threshold: float = option(
        DEFAULT_THRESHOLD, "a multi-label classifier predicts the labels whose probability is above this", min=0, max=1
    )
    label_prior: bool = option(
        True, "start the biases of a new multi-label classifier at each label's frequency in the training split"
    )


@register_task(
    "sentence_prediction",
    dataclass=SentencePredictionConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_prediction"},
)
class SentencePredictionTask(TextPairsTask):
    """Classify a text or a pair of texts, give it a set of labels, or predict a number for it."""

    cfg: SentencePredictionConfig
    preprocess_config = SentenceDataConfig

    def __init__(self, cfg: SentencePredictionConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self._renumbered: np.ndarray | None = None  # for each class of the data, the index of that class in the model
        self._is_multi_label = self.assets.get(PROBLEM_TYPE) == MULTI_LABEL.encode()
        self._is_predicting = False
        self._use_classes(json.loads(self.assets.get(LABELS, b"[]")))

    def _use_classes(self, names: list[str]) -> None:
        """Set the names of the classes. A single name means a regression, unless the task is multi-label."""
        self.classes, self.heads = names, Heads(classes=len(names), vocabulary=False)
        self.goal = ("pearson" if len(names) == 1 else "accuracy", True)
        if self._is_multi_label:
            self.goal = ("f1", True)
        if names:
            self.assets[LABELS] = json.dumps(names).encode()

    @classmethod
    def preprocess(cls, cfg: SentenceDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_sentences(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: SentencePredictionConfig) -> Self:
        task = super().setup(cfg)
        if cfg.is_fairseqs and (cfg.regression_target or any(task.fairseq_labels.glob("*.label"))):
            task._use_classes(list(REGRESSION_CLASSES))
        elif cfg.is_fairseqs:
            symbols = DataFolder(task.fairseq_labels).tokenizer().dictionary.symbols[4:]
            task._use_classes([symbol for symbol in symbols if not symbol.startswith("madeupword")])
        if not task.classes:
            raise UserError(f"{cfg.data} has no labels. Make it with lmkit-preprocess --task sentence_prediction.")
        if cfg.num_classes not in (None, len(task.classes)):
            raise UserError(
                f"--num-classes is {cfg.num_classes}, and {cfg.data} has {len(task.classes)}. Drop the flag."
            )
        if cfg.regression_target and len(task.classes) > 1:
            raise UserError(f"{cfg.data} has classes. For numbers, give --regression-target to lmkit-preprocess.")
        if cfg.multi_label and not task._is_multi_label:
            raise UserError(
                f"{cfg.data} has one label for each text. For sets, give --multi-label to lmkit-preprocess."
            )
        cfg.multi_label = task._is_multi_label  # so that a run resumes alike with and without the flag
        task._check_threshold()
        return task

    def _check_threshold(self) -> None:
        if self.cfg.threshold != DEFAULT_THRESHOLD and not self._is_multi_label:
            raise UserError("--threshold is for a multi-label classifier. Drop it, or preprocess with --multi-label.")

    def build_model(self, build: Callable[[], Any]) -> Any:
        """Return the model. A multi-label classifier starts out predicting how frequent each label is.

        From a probability of one half, the first updates would be spent on learning that most labels are rare.
        """
        from lmkit.models.language_model import LanguageModel

        model = super().build_model(build)
        has_data = self._is_multi_label and bool(self.cfg.data) and self.folders[0].has("train.label")
        if has_data and self.cfg.label_prior and isinstance(model, LanguageModel):
            if model.classifier is not None and model.classifier.bias is not None:
                bias = model.classifier.bias.detach()
                bias.copy_(bias.new_tensor(self._prior_log_odds()))
        return model

    def _prior_log_odds(self) -> list[float]:
        """Return the log-odds of each label in the training split, with one more example on each side."""
        stored = self.folders[0].open("train.label")
        counts = np.bincount(self._positions()[stored.read(0, stored.total)], minlength=len(self.classes))
        if self.cfg.few_shot:  # the other examples must not tell the model which labels are the frequent ones
            counts = np.full(len(counts), counts.mean())
        return list(np.log((counts + 1) / (len(stored) - counts + 1)).tolist())

    def _positions(self) -> np.ndarray:
        """Return the model's index for each class of the data."""
        return np.arange(len(self.classes)) if self._renumbered is None else self._renumbered

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Match the data's classes to those of a trained classifier by name, keeping the classifier's order."""
        model_classes = json.loads(assets.get(LABELS, b"[]"))
        if not self._is_multi_label:
            _check_problem_type(problem_type(assets, len(model_classes)), len(model_classes), source, exactly)
        elif exactly and model_classes:
            _require_multi_label(assets, len(model_classes), source)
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
        labels: np.ndarray | LabelSets
        if self._is_predicting and (self._is_multi_label or cfg.multi_label):  # the data's may be of another kind
            labels = np.full(len(texts[0]), IGNORE)
        elif self._is_multi_label:
            labels = self._label_sets(split)
        else:
            labels = self._labels(split, len(texts[0]))
        dataset = self.labelled(split, texts, labels)
        self.report_truncation(split, dataset.lengths.sum(1), dataset.kept.sum(1))
        chosen = self.chosen_examples(len(dataset), split)
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    def _label_sets(self, split: Split) -> LabelSets:
        return LabelSets(self.folder(split).open(f"{split.name}.label"), self._positions(), len(self.classes))

    def _labels(self, split: Split, count: int) -> np.ndarray:
        """Return the labels of the split's `count` examples. An unlabelled one has IGNORE, or NaN in a regression."""
        if not self.cfg.is_fairseqs:
            stored = self.folder(split).open(f"{split.name}.label")
            labels = stored.read(0, stored.total)
        elif len(self.classes) == 1:
            path = self.fairseq_labels / f"{split.name}.label"
            return read_numbers(path) if split.training or path.exists() else np.full(count, np.nan)
        else:
            folder = DataFolder(self.fairseq_labels)
            if not split.training and not folder.has(split.name):
                return np.full(count, IGNORE)
            stored = folder.open(split.name)
            labels = np.array([stored[index][0] - 4 for index in range(len(stored))])  # after fairseq's 4 special ids
            if len(unknown := np.flatnonzero(labels < 0)):
                raise UserError(f"{stored.prefix}: the example {unknown[0]} has a label that the training data lacks.")
        if self._renumbered is None:
            return labels
        return np.where(labels < 0, IGNORE, self._renumbered[labels.clip(0)])

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        outputs = np.array(list(predictions.values()))
        if self._is_multi_label:
            sets = self._label_sets(split)
            marks = np.stack([sets[index] for index in predictions])
            has_labels = ~np.isnan(marks[:, 0])
            return multi_label_metrics(marks[has_labels] == 1, outputs[has_labels] > self.cfg.threshold)
        labels = self._labels(split, len(predictions))[list(predictions)]
        if len(self.classes) == 1:
            has_label = ~np.isnan(labels)
            return regression_metrics(labels[has_label], outputs[has_label, 0])
        positive = next((self.classes.index(name) for name in ("1", "true") if name in self.classes), 1)
        has_label = labels >= 0
        return classification_metrics(labels[has_label], outputs[has_label].argmax(1), len(self.classes), positive)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        self._check_threshold()
        self._is_predicting = True
        if len(self.classes) == 1 and self.assets.get(PROBLEM_TYPE) == b"":
            notice(
                "This model names no problem_type. Its scores are raw, and transformers' pipeline gives their sigmoid."
            )
        for split, predictions in predictor.run_in_parts():
            for name, output in self.with_ids(split, predictions):
                yield {"id": name} | self._prediction(output)

    def _prediction(self, output: list[float]) -> dict[str, Any]:
        """Return what `lmkit-predict` prints for one example: its labels and class probabilities, or its score."""
        names = self.classes or list(map(str, range(len(output))))
        by_name = dict(zip(names, output, strict=True))
        problem = problem_type(self.assets, len(output))
        if problem == REGRESSION:
            return {"score": output[0]} if len(output) == 1 else {"scores": by_name}
        row: dict[str, Any] = {"label": names[int(np.argmax(output))]}
        if problem == MULTI_LABEL:
            row["labels"] = [name for name, probability in by_name.items() if probability > self.cfg.threshold]
        return row | {"probabilities": by_name}

    def describe(self, batch: Batch, row: int) -> str:
        label = batch["target"][row]
        if self._is_multi_label:
            label = [self.classes[index] for index in np.flatnonzero(np.asarray(label) == 1)]
        elif len(self.classes) > 1:
            label = self.classes[label] if label >= 0 else "none"
        return f"{super().describe({'net_input': batch['net_input']}, row)}\nlabel: {label}"


def _require_multi_label(assets: Mapping[str, bytes], outputs: int, source: str) -> None:
    """Refuse to evaluate a model on sets of labels if it was trained for something else."""
    if assets.get(PROBLEM_TYPE) == b"":
        notice(f"{source} names no problem_type, and is scored as a multi-label classifier.")
    elif (problem := problem_type(assets, outputs)) != MULTI_LABEL:
        raise UserError(
            f"{source} is no multi-label classifier (problem_type = {problem}), and the data has a set of labels for "
            "each text. Train one from it with --finetune-from-model and a new --save-dir."
        )


def _check_problem_type(problem: str, outputs: int, source: str, exactly: bool) -> None:
    """Refuse to evaluate a model that predicts several labels for a text, and warn before fine-tuning it."""
    if problem != MULTI_LABEL and (problem != REGRESSION or outputs == 1):
        return
    kind = "a multi-label classifier" if problem == MULTI_LABEL else f"a regression of {outputs} numbers"
    found = f"{source} is {kind} (problem_type = {problem}), and the data has one label for each text"
    hint = " For sets of labels, give --multi-label to lmkit-preprocess." if problem == MULTI_LABEL else ""
    if exactly:
        raise UserError(f"{found}, so its scores would mean nothing. Use lmkit-predict for its predictions.{hint}")
    warn(f"{found}. The fine-tuned model will predict one label for each text.{hint}")
