"""Extractive question answering over a table, and over the passages that it links to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import lmkit

from .display import show
from .pretraining import QUESTION
from .qa_data import TableQuestionsConfig, preprocess_questions
from .qa_windows import TableWindows


@dataclass
class TableQAConfig(lmkit.SupervisedConfig):
    tokens_per_sample: int = lmkit.option(
        512,
        "the most tokens of a sample, with the question and the special tokens; a larger table is read in several "
        "windows",
        min=32,
    )
    doc_stride: int = lmkit.option(
        64, "the number of tokens by which neighbouring windows of a long passage or cell overlap", min=0
    )
    max_question_length: int = lmkit.option(
        64, "cut questions to this many tokens, and at most to a third of --tokens-per-sample", min=1
    )
    max_answer_length: int = lmkit.option(30, "the most tokens of a predicted answer", min=1)


@lmkit.register_task(
    "table_qa",
    dataclass=TableQAConfig,
    defaults=lmkit.FINE_TUNING_DEFAULTS | {"arch": "tapas_small", "criterion": "span", "dataset.batch_size": 16},
)
class TableQATask(lmkit.SupervisedTask):
    """Question answering in which the answer is a span of a table's cell, or of a passage that a cell links to."""

    cfg: TableQAConfig
    preprocess_config = TableQuestionsConfig
    heads = lmkit.Heads(token_classes=2, vocabulary=False)
    goal = ("f1", True)
    fine_tuning_rate = 0.3

    @classmethod
    def preprocess(
        cls, cfg: TableQuestionsConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter
    ) -> None:
        preprocess_questions(cfg, make_tokenizer, out)

    def __init__(self, cfg: TableQAConfig, tokenizer: lmkit.Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.dictionary.add_special("mask", "<mask>")  # so that the ids are those of pretraining
        self.dictionary.add_special("question", QUESTION)

    def load_dataset(self, split: lmkit.Split) -> TableWindows:
        folder = self.folder(split)
        sizes = folder.open(split.name).sizes
        if not folder.has(f"{split.name}.asked"):
            raise lmkit.UserError(f"{folder.path} has no questions. Make it with lmkit-preprocess --task table_qa.")
        chosen = self.chosen_examples(len(sizes), split)
        if cut := np.count_nonzero(sizes[chosen] > self._limits[1]):
            lmkit.notice(f"{split.name}: {cut:,} questions are truncated to {self._limits[1]} tokens.")
        return TableWindows(folder, split.name, self.dictionary, chosen.tolist(), self._limits)

    @property
    def _limits(self) -> tuple[int, int, int]:
        cfg = self.cfg
        return cfg.tokens_per_sample, min(cfg.max_question_length, cfg.tokens_per_sample // 3), cfg.doc_stride

    def answers(
        self, split: lmkit.Split, predictions: Mapping[int, lmkit.Span]
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Yield two dicts for each question: the predicted answer, and the stored data with the gold answer.

        The answer's row and column count from 0, and the header is not counted.
        """
        folder = self.folder(split)
        texts, offsets = folder.open(f"{split.name}.text"), folder.open(f"{split.name}.offsets")
        dataset = TableWindows(folder, split.name, self.dictionary, range(len(folder.open(split.name))), self._limits)
        best: dict[int, int] = {}
        for index, span in sorted(predictions.items()):
            if span.example not in best or _margin(span) > _margin(predictions[best[span.example]]):
                best[span.example] = index
        for question, index in sorted(best.items()):
            span, window, record = predictions[index], dataset.windows[index], dataset.record(question)
            found = {key: record[key] for key in ("id", "question", "table_id")}
            if not np.isfinite(span.score):  # the tokenizer finds nothing in the table
                yield found | {"answer": "", "row": None, "column": None, "passage": None, "score": None}, record
                continue
            number, places = dataset.source(window, record)
            first, last = places[span.first], places[span.last]
            answer, _ = lmkit.span_text(texts.text(number), offsets[number].reshape(-1, 2), first, last)
            if window.passage:
                _, row, column, link = record["passages"][window.passage[0]]
            else:
                ends, link = dataset.evidence[number].cells[..., 1], None
                row, column = divmod(int(ends.ravel().searchsorted(first, "right")), ends.shape[1])
            yield (
                found | {"answer": answer, "row": row - 1, "column": column, "passage": link, "score": _margin(span)},
                record,
            )

    def evaluate(self, split: lmkit.Split, predictions: Mapping[int, lmkit.Span]) -> Mapping[str, float]:
        """Return `exact_match`, `f1` and `cell_accuracy`, in percent."""
        scores = [
            (
                *lmkit.answer_scores(found["answer"], [record["answer"]]),
                100.0 * any((row - 1, column) == (found["row"], found["column"]) for row, column in record["cells"]),
            )
            for found, record in self.answers(split, predictions)
            if record["answer"]
        ]
        if not scores:
            raise lmkit.UserError(f"The questions of {split.name} have no answers to score against. Use lmkit-predict.")
        return dict(zip(("exact_match", "f1", "cell_accuracy"), np.mean(scores, axis=0), strict=True))

    def predict(self, predictor: lmkit.Predictor) -> Iterator[dict[str, Any]]:
        return (found for found, _ in self.answers(*predictor.run()))

    def fingerprint(self, split: str) -> dict[str, Any]:
        own = {"doc_stride": self.cfg.doc_stride, "max_question_length": self.cfg.max_question_length}
        return super().fingerprint(split) | own

    def describe(self, batch: lmkit.Batch, row: int) -> str:
        inputs, (first, last) = batch["net_input"], batch["target"][row].tolist()
        tokens = inputs["src_tokens"][row, : inputs["src_lengths"][row]]
        names = dict.fromkeys(np.flatnonzero(tokens == self.dictionary.special("question")).tolist(), QUESTION)
        text = show(self.tokenizer, tokens, inputs["src_types"][row], names, [("", first, last)] if first else [])
        return text if first else f"{text}\nThis window has no answer."


def _margin(span: lmkit.Span) -> float:
    """Return by how much a span outscores "no answer" in its window, which makes windows comparable."""
    return span.score - span.null_score
