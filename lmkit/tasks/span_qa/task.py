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
    """The options of the task `span_qa`."""

    doc_stride: int = option(
        128,
        "the number of tokens by which consecutive windows of a long passage overlap; at most half a window is used",
        min=0,
    )
    max_question_length: int = option(
        64,
        "truncate questions to this many tokens, or to half a sample if that is fewer",
        min=1,
        aliases=("max_query_length",),
    )
    max_answer_length: int = option(30, "the maximum number of tokens in a predicted answer", min=1)
    no_answer: bool | None = option(
        None,
        "let the model predict that a question has no answer (default: on if the data has unanswerable questions)",
        aliases=("version_2_with_negative",),
    )
    null_score_diff_threshold: float = option(
        0.0, "predict no answer if its score exceeds that of the best span by more than this"
    )


class QuestionWindows(SpanWindows):
    """The samples of `span_qa`: a question, followed by a window of its passage. The task sets the attributes."""

    questions: IndexedArrays
    passages: IndexedArrays
    passage_of: np.ndarray  # the index of each question's passage, [questions]
    opening: list[int]  # the special ids before the question
    separator: list[int]  # the special ids between the question and the passage
    max_question_length: int

    def tokens(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        question = self.questions[example][: self.max_question_length]
        before = np.array([*self.opening, *question, *self.separator], np.int64)
        return before, self.passages[self.passage_of[example]]


class _SpanExamples(Mapping[int, SpanExample]):
    """Maps the index of each question in use to its `SpanExample`: its lengths in tokens and its answer's span.

    The values are made on demand from arrays, since a dict of millions would be large.
    """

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
    """Extractive question answering, as in SQuAD: predict the span of a passage that answers a question.

    A long passage is read in overlapping windows, each of which is a sample; see `SpanWindows`. The arguments are those
    of `Task`.
    """

    cfg: SpanQAConfig
    preprocess_config: ClassVar[type[FilesConfig]] = SpanDataConfig
    heads = Heads(token_classes=2, vocabulary=False, span=True)
    goal = ("f1", True)
    trailing = 0  # the number of tokens to drop from the end of each stored passage, such as an end token

    @classmethod
    def preprocess(cls, cfg: Any, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_questions(cfg, make_tokenizer, out)

    def load_dataset(self, split: Split) -> QuestionWindows:
        cfg, folder, size = self.cfg, self.folder(split), len(self.dictionary)
        passages = folder.open(split.name, size)
        if not folder.has(f"{split.name}.question"):
            raise UserError(f"{folder.path} has no questions. Make it with lmkit-preprocess and this --task.")
        questions, spans = folder.open(f"{split.name}.question", size), self.spans(split)
        opening, closing = self.special_tokens_around
        if not opening:  # position 0 stands for "no answer", so it must hold a special token
            opening = [self.dictionary.special("eos")]
        specials = len(opening) + len(self.after_question)
        limit = min(cfg.max_question_length, (cfg.tokens_per_sample - specials - len(closing)) // 2)
        chosen = self.chosen_examples(len(questions), split)
        before = specials + np.minimum(questions.sizes, limit)
        examples = _SpanExamples(chosen, before, passages.sizes - self.trailing, spans)
        windows = QuestionWindows(examples, closing, cfg.tokens_per_sample, cfg.doc_stride, split.training)
        windows.questions, windows.passages, windows.passage_of = questions, passages, spans[:, 0].copy()
        windows.opening, windows.separator, windows.max_question_length = opening, self.after_question, limit
        windows.pad = self.dictionary.pad
        lengths = questions.sizes[chosen]
        too_long = lengths[lengths > limit]
        if len(too_long):
            notice(
                f"{split.name}: {len(too_long):,} questions are truncated to {limit} tokens, and lose "
                f"{(too_long - limit).sum():,}."
            )
        if windows.unreachable:
            notice(
                f"{split.name}: {windows.unreachable:,} answers fit no window. Raise --tokens-per-sample or "
                "--doc-stride."
            )
        return windows

    @property
    def after_question(self) -> list[int]:
        """The special ids between a question and its passage.

        They start with the `question` token if the dictionary has one, as for a model pretrained like Splinter.
        """
        question_token = self.dictionary.specials.get("question")
        return self.separator if question_token is None else [question_token, *self.separator]

    def spans(self, split: Split) -> np.ndarray:
        """Return each question's passage index and its answer's first and last token (or -1), as [questions, 3].

        Args:
            split: The split to read.
        """
        stored = self.folder(split).open(f"{split.name}.span")
        return stored.read(0, stored.total).reshape(-1, 3)

    def answers(self, split: Split, predictions: Mapping[int, Span]) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield each question's prediction, with the list of its gold answers, or with None if it is unlabelled.

        A prediction is a dict of `id`, `answer` (text from the passage, or "" for no answer), `answer_start` and
        `score`.

        Args:
            split: The split that was predicted.
            predictions: The best span of each window, by sample id.
        """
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
        metrics = dict(zip(("exact_match", "f1"), scores.mean(0), strict=True))
        answerable = np.array([bool(golds) for _, golds in pairs])
        if 0 < answerable.sum() < len(pairs):
            metrics |= {
                "has_answer_f1": scores[answerable, 1].mean(),
                "no_answer_accuracy": scores[~answerable, 0].mean(),
            }
        return metrics

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        # The windows of a part's last question, whose other windows may be in the next part.
        pending: dict[int, Span] = {}
        for split, predictions in predictor.run_in_parts():
            windows = pending | predictions
            last = max(span.example for span in windows.values())
            pending = {index: span for index, span in windows.items() if span.example == last}
            complete = {index: span for index, span in windows.items() if span.example != last}
            yield from (row for row, _ in self.answers(split, complete))
        yield from (row for row, _ in self.answers(split, pending))

    def fingerprint(self, split: str) -> dict[str, Any]:
        options = {"doc_stride": self.cfg.doc_stride, "max_question_length": self.cfg.max_question_length}
        return super().fingerprint(split) | options

    def describe(self, batch: Batch, row: int) -> str:
        first, last = batch["target"][row]
        answer = self.tokenizer.decode(batch["net_input"]["src_tokens"][row, first : last + 1].tolist())
        return f"{super().describe({'net_input': batch['net_input']}, row)}\nanswer: {answer if first else 'none here'}"
