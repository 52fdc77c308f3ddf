"""Extractive question answering: the answer is a span of a passage, or there is none."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import Batch
from lmkit.data.datasets.windows import Span, SpanExample, SpanWindows, best_spans
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.indexed import IndexedArrays
from lmkit.data.tokenizers import TokenizerFactory
from lmkit.data.tokenizers.offsets import span_text
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.heads import Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.scoring import answer_scores
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS, SupervisedConfig, SupervisedTask
from lmkit.tasks.span_qa.reader import NO_ANSWERS, SpanDataConfig, preprocess_questions


@dataclass
class SpanQAConfig(SupervisedConfig):
    doc_stride: int = option(128, "the tokens that neighbouring windows share; at most half a window", min=0)
    max_question_length: int = option(
        64, "cut and count longer questions; at most half a sample", min=1, aliases=("max_query_length",)
    )
    max_answer_length: int = option(30, "the most tokens of a predicted answer", min=1)
    no_answer: bool | None = option(
        None, "allow an empty answer (default: if the data has any)", aliases=("version_2_with_negative",)
    )
    null_score_diff_threshold: float = option(0.0, "answer nothing if that scores this much above the best span")


class QuestionWindows(SpanWindows):
    questions: IndexedArrays
    passages: IndexedArrays
    passage_of: np.ndarray
    special_tokens_around: tuple[list[int], int, list[int]]  # the opening, the most tokens of a question, the separator

    def tokens(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        opening, most, separator = self.special_tokens_around
        before = np.array([*opening, *self.questions[example][:most], *separator], np.int64)
        return before, self.passages[self.passage_of[example]]


class _Shapes(Mapping[int, SpanExample]):
    """The shapes of the chosen questions, made on demand from arrays, since a dict of millions would be large."""

    def __init__(self, chosen: np.ndarray, before: np.ndarray, passage_sizes: np.ndarray, spans: np.ndarray) -> None:
        self._chosen, self._before, self._passage_sizes, self._spans = chosen, before, passage_sizes, spans

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._chosen)

    def __getitem__(self, number: int) -> SpanExample:
        passage, first, last = self._spans[number].tolist()
        return SpanExample(int(self._before[number]), int(self._passage_sizes[passage]), (first, last))


@register_task("span_qa", dataclass=SpanQAConfig, defaults=FINE_TUNING_DEFAULTS | {"criterion": "span"})
class SpanQATask(SupervisedTask):
    """Questions that a span of a passage answers."""

    cfg: SpanQAConfig
    preprocess_config: ClassVar[type[FilesConfig]] = SpanDataConfig
    heads = Heads(token_classes=2, vocabulary=False, span=True)
    goal = ("f1", True)
    trailing = 0  # tokens at the end of each stored passage that are not part of it

    @classmethod
    def preprocess(cls, cfg: Any, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_questions(cfg, make_tokenizer, out)

    def load_dataset(self, split: Split) -> QuestionWindows:
        cfg, folder, size = self.cfg, self.folder(split), len(self.dictionary)
        passages = folder.open(split.name, size)
        if not folder.has(f"{split.name}.question"):
            raise UserError(f"{folder.path} has no questions. Make it with lmkit-preprocess and this --task.")
        questions, spans = folder.open(f"{split.name}.question", size), self.spans(split)
        opening, closing = (
            self.special_tokens_around[0] or [self.dictionary.special("eos")],
            self.special_tokens_around[1],
        )  # position 0 is "no answer"
        specials = len(opening) + len(self.after_question)
        most = min(cfg.max_question_length, (cfg.tokens_per_sample - specials - len(closing)) // 2)
        chosen = self.chosen_examples(len(questions), split)
        before = specials + np.minimum(questions.sizes, most)
        examples = _Shapes(chosen, before, passages.sizes - self.trailing, spans)
        windows = QuestionWindows(examples, closing, cfg.tokens_per_sample, cfg.doc_stride, split.training)
        windows.questions, windows.passages, windows.passage_of = questions, passages, spans[:, 0].copy()
        windows.special_tokens_around, windows.pad = (opening, most, self.after_question), self.dictionary.pad
        if len(long := questions.sizes[chosen][questions.sizes[chosen] > most]):
            notice(
                f"{split.name}: {len(long):,} questions are truncated to {most} tokens, and lose "
                f"{(long - most).sum():,}."
            )
        if windows.unreachable:
            notice(
                f"{split.name}: {windows.unreachable:,} answers fit no window. Raise --tokens-per-sample or "
                "--doc-stride."
            )
        return windows

    @property
    def after_question(self) -> list[int]:
        """A model that was pretrained to ask at a `question` token gets it, as in Splinter and ReasonBERT."""
        asking = self.dictionary.specials.get("question")
        return self.separator if asking is None else [asking, *self.separator]

    def spans(self, split: Split) -> np.ndarray:
        """For each question: its passage, and its answer's first and last token."""
        stored = self.folder(split).open(f"{split.name}.span")
        return stored.read(0, stored.total).reshape(-1, 3)

    def answers(self, split: Split, predictions: Mapping[int, Span]) -> Iterator[tuple[dict[str, Any], Any]]:
        """Each question's predicted answer, sliced from its passage, with its gold answers."""
        folder, passage_of = self.folder(split), self.spans(split)[:, 0]
        contexts, offsets, golds = (folder.open(f"{split.name}.{part}") for part in ("context", "offsets", "answers"))
        may_abstain = self._has_unanswerable if self.cfg.no_answer is None else self.cfg.no_answer
        for number, span in sorted(best_spans(predictions).items()):
            gold, passage = json.loads(golds.text(number)), passage_of[number]
            row = {"id": gold["id"], "answer": "", "answer_start": None, "score": span.null_score}
            abstains = may_abstain and span.null_score - span.score > self.cfg.null_score_diff_threshold
            if np.isfinite(span.score) and not abstains:
                text, start = span_text(contexts.text(passage), offsets[passage].reshape(-1, 2), span.first, span.last)
                row |= {"answer": text, "answer_start": start, "score": span.score}
            yield row, gold["answers"]

    @property
    def _has_unanswerable(self) -> bool:
        return self.assets.get(NO_ANSWERS) == b"true"

    def evaluate(self, split: Split, predictions: Mapping[int, Span]) -> Mapping[str, float]:
        pairs = [(row["answer"], golds) for row, golds in self.answers(split, predictions) if golds is not None]
        if not pairs:
            raise UserError(f"The questions of {split.name} have no answers to score against. Use lmkit-predict.")
        scores = np.array([answer_scores(answer, golds, self._has_unanswerable) for answer, golds in pairs])
        figures = dict(zip(("exact_match", "f1"), scores.mean(0), strict=True))
        answerable = np.array([bool(golds) for _, golds in pairs])
        if 0 < answerable.sum() < len(pairs):
            figures |= {
                "has_answer_f1": scores[answerable, 1].mean(),
                "no_answer_accuracy": scores[~answerable, 0].mean(),
            }
        return figures

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        held: dict[int, Span] = {}  # the windows of a part's last question, which may have more in the next part
        for split, predictions in predictor.run_in_parts():
            windows = held | predictions
            last = max(span.example for span in windows.values())
            held = {index: span for index, span in windows.items() if span.example == last}
            complete = {index: span for index, span in windows.items() if span.example != last}
            yield from (row for row, _ in self.answers(split, complete))
        yield from (row for row, _ in self.answers(split, held))

    def fingerprint(self, split: str) -> dict[str, Any]:
        own = {"doc_stride": self.cfg.doc_stride, "max_question_length": self.cfg.max_question_length}
        return super().fingerprint(split) | own

    def describe(self, batch: Batch, row: int) -> str:
        first, last = batch["target"][row]
        answer = self.tokenizer.decode(batch["net_input"]["src_tokens"][row, first : last + 1].tolist())
        return f"{super().describe({'net_input': batch['net_input']}, row)}\nanswer: {answer if first else 'none here'}"
