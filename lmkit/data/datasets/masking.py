"""Masking tokens, whole words or spans at random for masked language modelling, with fairseq's options."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmkit.config import option
from lmkit.data.datasets._masking import RowMasker
from lmkit.data.datasets.base import IGNORE
from lmkit.data.datasets.words import Words
from lmkit.data.tokenizers import Tokenizer
from lmkit.errors import UserError


@dataclass
class MaskingConfig:
    """The options that say which tokens a `Masker` chooses and how it corrupts them. Mix it into a task's config."""

    mask_prob: float = option(
        0.15,
        "the share of tokens that are chosen for the model to predict",
        min=1e-6,
        max=1,
        aliases=("masked_lm_prob",),
    )
    leave_unmasked_prob: float = option(
        0.1, "the share of the chosen tokens that stay unchanged in the input, instead of being masked", min=0, max=1
    )
    random_token_prob: float = option(
        0.1, "the share of the chosen tokens that are replaced by a random token, instead of being masked", min=0, max=1
    )
    freq_weighted_replacement: bool = option(
        False, "draw the random replacement tokens by their frequency in the training text, not uniformly"
    )
    mask_whole_words: bool = option(False, "mask all tokens of a word together")
    mask_multiple_length: int = option(
        1, "mask spans of N consecutive tokens (or words, with --mask-whole-words)", min=1
    )
    mask_stdev: float = option(
        0.0,
        "vary the length of masked spans around --mask-multiple-length, with this standard deviation",
        min=0,
        max=1e6,
    )
    mask_max_ngram: int = option(
        0,
        "mask n-grams of 1 to N tokens (or words, with --mask-whole-words), as Megatron does; 0 turns this off",
        min=0,
        max=64,
        aliases=("max_ngram",),
    )
    word_segmenter: Literal["jieba", "none"] = option(
        "jieba",
        "how --mask-whole-words finds the words of Chinese text: jieba segments the text, and none goes by the "
        "tokenizer's word boundaries alone",
    )

    def __post_init__(self) -> None:
        if hasattr(super(), "__post_init__"):  # that of the task's config, into which this class is mixed
            super().__post_init__()  # type: ignore[misc]
        if self.mask_max_ngram and (self.mask_multiple_length > 1 or self.mask_stdev):
            raise UserError("--mask-max-ngram and --mask-multiple-length exclude each other. Set the first to 0.")
        if self.leave_unmasked_prob + self.random_token_prob > 1 + 1e-9:
            raise UserError("--leave-unmasked-prob and --random-token-prob add up to more than 1. Lower one.")


class Masker:
    """Chooses the tokens of a sample that a masked language model must predict, and corrupts them in the input.

    Args:
        cfg: How many tokens to choose, and what to replace them with.
        tokenizer: The task's tokenizer. Its dictionary must have a mask token, which `MaskingTask` adds.
    """

    def __init__(self, cfg: MaskingConfig, tokenizer: Tokenizer) -> None:
        self._made_from = (cfg, tokenizer)
        dictionary = tokenizer.dictionary
        specials = list(dictionary.specials.values())
        self._words = Words(tokenizer, cfg.word_segmenter == "jieba") if cfg.mask_whole_words else None
        counts = dictionary.counts if cfg.freq_weighted_replacement else [1] * len(dictionary)
        weights = np.array(counts, np.float64).clip(0)
        weights[specials] = 0
        if cfg.random_token_prob and not weights.any():
            raise UserError("--freq-weighted-replacement needs counts, and those of the dictionary are all 0.")
        self._rows = RowMasker(
            dictionary.special("mask"),
            cfg.mask_prob,
            cfg.leave_unmasked_prob,
            cfg.random_token_prob,
            cfg.mask_multiple_length,
            cfg.mask_stdev,
            cfg.mask_max_ngram,
            np.cumsum(weights),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Masker, self._made_from

    def __call__(
        self, tokens: np.ndarray, key: int, protected: np.ndarray | None = None, at_least_one: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mask one sample.

        Args:
            tokens: The sample's token ids, [length]. They are not changed.
            key: A random 64-bit number that decides the masking, such as `int(rng.integers(2**63))`.
            protected: True at the positions that must never be chosen, [length].
            at_least_one: Choose at least one token, however short the sample is.

        Returns:
            The corrupted ids [length], and the targets [length]: the original id at each chosen position, and `IGNORE`
                elsewhere.
        """
        source = np.array(tokens, np.int64)
        target = np.full(len(source), IGNORE, np.int64)
        eligible = np.ones(len(source), np.uint8) if protected is None else np.logical_not(protected).view(np.uint8)
        continues = self._words.continues(source) if self._words else np.zeros(len(source), np.uint8)
        self._rows.mask(source, target, eligible, continues, key, at_least_one)
        return source, target
