"""Multiple choice: the model scores a text with each of its choices."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE, Batch, Dataset, Subset
from lmkit.data.storage.folder import DataFolder
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import TokenizerFactory
from lmkit.errors import UserError
from lmkit.models.heads import Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS
from lmkit.tasks.common.text_pairs import LabelledTexts, TextPairsConfig, TextPairsTask, read_numbers
from lmkit.tasks.sentence_ranking.reader import RankingDataConfig, preprocess_choices


@dataclass
class SentenceRankingConfig(TextPairsConfig):
    max_option_length: int | None = option(
        None, "for fairseq's folders: cut each choice to this many tokens, without special ones", min=2
    )


class Choices(Dataset):
    def __init__(self, pairs: Sequence[LabelledTexts], counts: np.ndarray | None) -> None:
        """`pairs` has a dataset for each choice. `counts` are the samples' numbers of real choices, if they differ."""
        self.pairs, self.counts = pairs, counts

    def __len__(self) -> int:
        return len(self.pairs[0])

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Those of the longest choice, as in fairseq."""
        return np.max([each.sizes(indices) for each in self.pairs], axis=0)

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        counts = np.full(len(indices), len(self.pairs)) if self.counts is None else self.counts[indices]
        batch: Batch = {"ntokens": 0}
        for number, pair in enumerate(self.pairs[: counts.max()], 1):
            own = pair.batch(indices, seed, epoch)
            batch[f"net_input{number}"], batch["target"] = own["net_input"], own["target"]
            batch["ntokens"] += int(own["net_input"]["src_lengths"][counts >= number].sum())
        if self.counts is not None:
            batch["choice_count"] = counts
        return batch


@register_task(
    "sentence_ranking",
    dataclass=SentenceRankingConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_ranking", "dataset.batch_size": 16},
)
class SentenceRankingTask(TextPairsTask):
    cfg: SentenceRankingConfig
    preprocess_config = RankingDataConfig
    heads = Heads(classes=1, vocabulary=False)
    goal = ("accuracy", True)

    @classmethod
    def preprocess(cls, cfg: RankingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_choices(cfg, make_tokenizer, out)

    def load_dataset(self, split: Split) -> Dataset:
        cfg, size, counts = self.cfg, len(self.dictionary), None
        if cfg.is_fairseqs:  # where each choice comes before the text
            text, *choices = (folder.open(split.name, size) for folder in self.folders)
            path, pairs = Path(cfg.data, "label", f"{split.name}.label"), [[choice, text] for choice in choices]
            labels = read_numbers(path).astype(np.int64) if path.exists() else np.full(len(text), IGNORE)
        else:
            folder: DataFolder = self.folder(split)
            text, names = folder.open(split.name, size), (f"{split.name}.choice{n}" for n in itertools.count(1))
            pairs = [[text, folder.open(name, size)] for name in itertools.takewhile(folder.has, names)]
            labels = folder.open(f"{split.name}.label").read(0, len(text)) if pairs else np.zeros(0)
            if folder.has(f"{split.name}.choice_count"):
                counts = folder.open(f"{split.name}.choice_count").read(0, len(text))
        if len(pairs) < 2 or cfg.num_classes not in (None, len(pairs)) or labels.max() >= len(pairs):
            raise UserError(
                f"{cfg.data} has {len(pairs)} choices, too few for its labels or not --num-classes. Make it with "
                "lmkit-preprocess --task sentence_ranking."
            )
        dataset = Choices([self.labelled(split, texts, labels, cfg.max_option_length) for texts in pairs], counts)
        chosen = self.chosen_examples(len(dataset), split)
        return dataset if len(chosen) == len(dataset) else Subset(dataset, chosen)

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        for split, predictions in predictor.run_in_parts():
            for name, output in self.named(split, predictions):
                yield {"id": name, "label": int(np.argmax(output)), "probabilities": output}

    def describe(self, batch: Batch, row: int) -> str:
        shown = [
            super(SentenceRankingTask, self).describe({"net_input": batch[key]}, row)
            for key in batch
            if "net_input" in key
        ]
        if "choice_count" in batch:
            shown = shown[: batch["choice_count"][row]]
        return "".join(
            f"\n{'*' if number == batch['target'][row] else ' '} {text}" for number, text in enumerate(shown)
        )
