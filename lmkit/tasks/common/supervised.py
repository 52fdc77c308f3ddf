"""The base class of tasks that fine-tune on labelled examples."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.randomness import keys
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split, Task, TaskConfig

# BERT's recipe: the learning rate warms up for a tenth of the run, and decays over the rest.
FINE_TUNING_DEFAULTS = {
    "arch": "modernbert_small",
    "dataset.batch_size": 32,
    "lr_scheduler.warmup_fraction": 0.1,
    "lr_scheduler.decay_fraction": 0.9,
}


@dataclass
class SupervisedConfig(TaskConfig):
    """The options of a `SupervisedTask`: how long a sample is, and few-shot sampling."""

    tokens_per_sample: int = option(
        512, "the maximum number of tokens in a sample, including special tokens", min=8, aliases=("max_seq_length",)
    )
    few_shot: int | None = option(
        None, "train on only N examples, drawn at random from the training split", min=1, aliases=("num_examples",)
    )
    few_shot_seed: int | None = option(None, "the seed that draws the examples for --few-shot (default: --seed)", min=0)


class SupervisedTask(Task):
    """The base class of tasks on labelled examples. By default it trains for 3 epochs.

    A subclass implements `load_dataset`, and calls `chosen_examples` there to honour `--few-shot`. The arguments are
    those of `Task`.
    """

    cfg: SupervisedConfig
    default_epochs = 3
    _adds_mask_token = True  # a task that takes causal models, whose dictionaries lack that token, turns this off

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        task = super().setup(cfg)
        # Masked pretraining appends <mask> to such a dictionary, and the sizes must match to fine-tune that model.
        if cls._adds_mask_token and task.dictionary.is_fairseq and task.tokenizer.special_tokens_around is None:
            task.dictionary.add_special("mask", "<mask>")
        return task

    @property
    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """The ids before and after a text: a pretrained tokenizer's own, or else `<s>` and `</s>`."""
        return self.tokenizer.special_tokens_around or (
            [self.dictionary.special("bos")],
            [self.dictionary.special("eos")],
        )

    @property
    def separator(self) -> list[int]:
        """The ids between the two texts of a pair: a pretrained tokenizer's own, or else RoBERTa's `</s></s>`."""
        return [self.dictionary.special("eos")] * 2 if self.tokenizer.separator is None else self.tokenizer.separator

    def encode(self, text: str) -> list[int]:
        return [
            *self.special_tokens_around[0],
            *self.tokenizer.encode(as_one_line(text, self.tokenizer)),
            *self.special_tokens_around[1],
        ]

    def chosen_examples(self, count: int, split: Split) -> np.ndarray:
        """Return the sorted indices of the examples to use: all, or in training the random sample of `--few-shot`.

        With the same seed, a larger sample contains every smaller one.

        Args:
            count: The number of examples in the split.
            split: The split that is being loaded.
        """
        wanted, seed = self.cfg.few_shot, self.cfg.few_shot_seed
        if not split.training or not wanted:
            return np.arange(count)
        if wanted > count:
            raise UserError(f"--few-shot {wanted} is more than the {count:,} examples of {split.name}.")
        notice(f"Training on {wanted:,} of the {count:,} examples of {split.name}.")
        shuffled = np.argsort(keys(split.seed if seed is None else seed, np.arange(count)))
        return np.sort(shuffled[:wanted])

    def fingerprint(self, split: str) -> dict[str, Any]:
        options = ("tokens_per_sample", "few_shot", "few_shot_seed")
        return super().fingerprint(split) | {name: getattr(self.cfg, name) for name in options}
