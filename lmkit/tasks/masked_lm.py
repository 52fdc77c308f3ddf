"""The task `masked_lm`: masked language modelling as in RoBERTa, with new masks in each epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkit.data.datasets.base import Item, SeededDataset
from lmkit.data.datasets.blocks import TokenBlocks
from lmkit.data.datasets.masking import Masker, MaskingConfig
from lmkit.data.dictionary import Dictionary
from lmkit.data.randomness import keys
from lmkit.data.tokenizers import Tokenizer
from lmkit.registry import register_task
from lmkit.tasks.base import Split, Task, lines_of
from lmkit.tasks.common.text import BlockDataset, TextConfig, TextTask

MASK = "<mask>"


@dataclass
class MaskedLMConfig(MaskingConfig, TextConfig):
    """The options of the task `masked_lm`: those of `TextConfig` and of `MaskingConfig`."""


class MaskedLMDataset(BlockDataset, SeededDataset):
    """Samples for masked language modelling: `<s>` and a block of the corpus, with some tokens masked by `masker`."""

    def __init__(self, blocks: TokenBlocks, dictionary: Dictionary, masker: Masker, training: bool) -> None:
        super().__init__(blocks, dictionary.pad, extra=1)
        self.bos, self.masker, self.training = [dictionary.special("bos")], masker, training

    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        bounds, mask_keys = self.blocks.bounds(indices).tolist(), keys(seed, epoch, indices).tolist()
        items: list[Item] = []
        for index, (start, end), key in zip(indices.tolist(), bounds, mask_keys, strict=True):
            tokens = np.concatenate([self.bos, self.blocks.read(start, end, seed, epoch)])
            # The first validation sample always has a target, so that even a tiny validation set has a loss.
            source, target = self.masker(tokens, key, at_least_one=index == 0 and not self.training)
            items.append({"src_tokens": source, "target": target})
        return items


class MaskingTask(Task):
    """The base class of tasks that mask tokens. It adds `<mask>` to the dictionary if that has no mask token.

    The arguments are those of `Task`.

    Attributes:
        mask: The id of the mask token.
    """

    objective = "masked"

    def __init__(self, cfg: Any, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.mask = self.dictionary.add_special("mask", MASK)

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        return [self.dictionary.special("bos")], [self.dictionary.special("eos")]

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text: `<s>`, and then each line followed by `</s>`.

        Args:
            text: The text, in which `<mask>` stands for the mask token.
        """
        ids, closing = self.special_tokens_around
        is_pretrained = self.tokenizer.special_tokens_around is not None
        lines = [text] if is_pretrained else lines_of(text)  # a pretrained tokenizer encodes line breaks itself
        for line in lines:
            parts = line.replace(self.dictionary[self.mask], MASK).split(MASK)
            ids += self.tokenizer.encode_around(parts, self.mask) + closing
        return ids

    def predict_line(self, text: str, handle: Any) -> dict[str, Any]:
        """Return under `masks` the five likeliest tokens for each mask of a line, with their probabilities.

        Args:
            text: The line, in which `<mask>` stands for the mask token.
            handle: The loaded model, as from `lmkit.load`.
        """
        masks = self.encode(text).count(self.mask)
        found = handle.fill_mask(text) if masks else []
        guesses = [found] if masks == 1 else found
        return {"masks": [[{"token": g.token, "probability": g.probability} for g in each] for each in guesses]}


@register_task("masked_lm", dataclass=MaskedLMConfig, defaults={"arch": "masked_small", "criterion": "masked_lm"})
class MaskedLMTask(MaskingTask, TextTask):
    """Masked language modelling: predict the masked tokens of a block of text from the other tokens.

    A batch has `src_tokens` and `target`, each [samples, length]. The target is the original id at each position to
    predict, and `IGNORE` elsewhere. The arguments are those of `Task`.
    """

    cfg: MaskedLMConfig

    def load_dataset(self, split: Split) -> MaskedLMDataset:
        masker = Masker(self.cfg, self.tokenizer)
        return MaskedLMDataset(self.load_blocks(split, extra=1), self.dictionary, masker, split.training)
