"""The base of tasks that fine-tune on labelled examples."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.randomness import keys
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split, Task, TaskConfig

# BERT's recipe: a tenth of the run to warm up, and the rest to fall.
FINE_TUNING_DEFAULTS = {
    "arch": "modernbert_small",
    "dataset.batch_size": 32,
    "lr_scheduler.warmup_fraction": 0.1,
    "lr_scheduler.decay_fraction": 0.9,
}


@dataclass
class SupervisedConfig(TaskConfig):
    tokens_per_sample: int = option(
        512, "the most tokens of a sample, special ones included", min=8, aliases=("max_seq_length",)
    )
    few_shot: int | None = option(None, "train on only N examples, drawn at random", min=1, aliases=("num_examples",))
    few_shot_seed: int | None = option(None, "draws them (default: --seed)", min=0)


class SupervisedTask(Task):
    """The base of tasks on labelled examples, with few-shot sampling."""

    cfg: SupervisedConfig
    default_epochs = 3

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        task = super().setup(cfg)
        if (
            task.dictionary.is_fairseq and task.tokenizer.special_tokens_around is None
        ):  # a masked model of this dictionary has it
            task.dictionary.add_special("mask", "<mask>")
        return task

    @property
    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        return self.tokenizer.special_tokens_around or (
            [self.dictionary.special("bos")],
            [self.dictionary.special("eos")],
        )

    @property
    def separator(self) -> list[int]:
        """That of a pretrained tokenizer, or RoBERTa's."""
        return [self.dictionary.special("eos")] * 2 if self.tokenizer.separator is None else self.tokenizer.separator

    def encode(self, text: str) -> list[int]:
        return [
            *self.special_tokens_around[0],
            *self.tokenizer.encode(as_one_line(text, self.tokenizer)),
            *self.special_tokens_around[1],
        ]

    def chosen_examples(self, count: int, split: Split) -> np.ndarray:
        """All of them, or the few-shot sample, which holds every smaller one of its seed."""
        wanted, seed = self.cfg.few_shot, self.cfg.few_shot_seed
        if not split.training or not wanted:
            return np.arange(count)
        if wanted > count:
            raise UserError(f"--few-shot {wanted} is more than the {count:,} examples of {split.name}.")
        notice(f"Training on {wanted:,} of the {count:,} examples of {split.name}.")
        return np.sort(np.argsort(keys(split.seed if seed is None else seed, np.arange(count)))[:wanted])

    def fingerprint(self, split: str) -> dict[str, Any]:
        own = ("tokens_per_sample", "few_shot", "few_shot_seed")
        return super().fingerprint(split) | {name: getattr(self.cfg, name) for name in own}
