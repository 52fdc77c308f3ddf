"""Multiple choice: the model scores a text together with each of its choices, and the highest score wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE, Batch, Dataset, Item, Subset
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import TokenizerFactory
from lmkit.errors import UserError
from lmkit.models.heads import Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS
from lmkit.tasks.common.text_pairs import LabelledTexts, TextPairsConfig, TextPairsTask, read_numbers
from lmkit.tasks.sentence_ranking.reader import RankingDataConfig, preprocess_choices
from lmkit.tasks.sentence_ranking.texts import choice_arrays


@dataclass
class SentenceRankingConfig(TextPairsConfig):
    """The options of the task `sentence_ranking`."""

    max_option_length: int | None = option(
        None, "truncate each choice to this many tokens, not counting special tokens", min=2
    )


class Choices(Dataset):
    """One sample for each multiple-choice question. Its inputs `net_input1`, `net_input2`, ... are its choices.

    Args:
        pairs: For each choice, the dataset that pairs every question's text with that choice.
        counts: Each question's number of choices, [samples], or None if all questions have as many. A question with
            fewer than the most is filled up with empty choices.
    """

    def __init__(self, pairs: Sequence[LabelledTexts], counts: np.ndarray | None) -> None:
        self.pairs, self.counts, self.pad = pairs, counts, pairs[0].pad

    def __len__(self) -> int:
        return len(self.pairs[0])

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return each sample's length with its longest choice, as fairseq does."""
        return np.max([pair.sizes(indices) for pair in self.pairs], axis=0)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        item: dict[str, Any] = {}
        for number, pair in enumerate(self.pairs, 1):
            inputs = dict(pair.item(index, rng))
            item["target"] = inputs.pop("target")
            item[f"net_input{number}"] = inputs
        if self.counts is not None:
            item["choice_count"] = self.counts[index]
        return item

    def collate(self, items: Sequence[Item]) -> Batch:
        """Pad multiple-choice samples into a batch, with only as many choices as its largest question has.

        `ntokens` leaves out the empty choices that fill up the other questions.
        """
        batch = super().collate(items)
        inputs = sum(key.startswith("net_input") for key in batch)
        counts = batch.get("choice_count", np.full(len(items), inputs))
        batch["ntokens"] = 0
        for number in range(1, inputs + 1):
            is_real = counts >= number
            if is_real.any():
                batch["ntokens"] += int(batch[f"net_input{number}"]["src_lengths"][is_real].sum())
            else:
                del batch[f"net_input{number}"]
        return batch

    def token_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's tokens before and after truncation, summed over its real choices: two of [samples]."""
        before, after = np.zeros(len(self), np.int64), np.zeros(len(self), np.int64)
        for number, pair in enumerate(self.pairs, 1):
            is_real = True if self.counts is None else self.counts >= number
            before += np.where(is_real, pair.lengths.sum(1), 0)
            after += np.where(is_real, pair.kept.sum(1), 0)
        return before, after


@register_task(
    "sentence_ranking",
    dataclass=SentenceRankingConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_ranking", "dataset.batch_size": 16},
)
class SentenceRankingTask(TextPairsTask):
    """Multiple choice: pick the right one of several choices for a text."""

    cfg: SentenceRankingConfig
    preprocess_config = RankingDataConfig
    heads = Heads(classes=1, vocabulary=False)
    goal = ("accuracy", True)

    @classmethod
    def preprocess(cls, cfg: RankingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_choices(cfg, make_tokenizer, out)

    def load_dataset(self, split: Split) -> Dataset:
        cfg, size, counts = self.cfg, len(self.dictionary), None
        if cfg.is_fairseqs:  # in fairseq's samples, the choice comes before the text
            text, *choices = (folder.open(split.name, size) for folder in self.folders)
            pairs = [[choice, text] for choice in choices]
            path = self.fairseq_labels / f"{split.name}.label"
            has_labels = split.training or path.exists()
            labels = read_numbers(path).astype(np.int64) if has_labels else np.full(len(text), IGNORE)
        else:
            folder = self.folder(split)
            text = folder.open(split.name, size)
            pairs = [[text, folder.open(name, size)] for name in choice_arrays(folder, split.name)]
            labels = folder.open(f"{split.name}.label").read(0, len(text)) if pairs else np.zeros(0)
            if folder.has(f"{split.name}.choice_count"):
                counts = folder.open(f"{split.name}.choice_count").read(0, len(text))
        if len(pairs) < 2 or cfg.num_classes not in (None, len(pairs)) or labels.max() >= len(pairs):
            raise UserError(
                f"{cfg.data} has {len(pairs)} choices, too few for its labels or not --num-classes. Make it with "
                "lmkit-preprocess --task sentence_ranking."
            )
        limits = (cfg.max_option_length, None) if cfg.is_fairseqs else (None, cfg.max_option_length)
        dataset = Choices([self.labelled(split, texts, labels, limits) for texts in pairs], counts)
        other_limit = ", or exceed --max-option-length" if cfg.max_option_length else ""
        self.report_truncation(split, *dataset.token_counts(), other_limit)
        chosen = self.chosen_examples(len(dataset), split)
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        for split, predictions in predictor.run_in_parts():
            for name, output in self.with_ids(split, predictions):
                yield {"id": name, "label": int(np.argmax(output)), "probabilities": output}

    def describe(self, batch: Batch, row: int) -> str:
        """Show a sample with one choice on each line. A star marks the right choice."""
        inputs = [batch[key] for key in batch if "net_input" in key]
        if "choice_count" in batch:
            inputs = inputs[: batch["choice_count"][row]]
        lines = []
        for number, net_input in enumerate(inputs):
            mark = "*" if number == batch["target"][row] else " "
            lines.append(f"\n{mark} {super().describe({'net_input': net_input}, row)}")
        return "".join(lines)
