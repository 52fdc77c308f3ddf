"""Dynamic masking of tokens, whole words or spans, with fairseq's options."""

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
    mask_prob: float = option(0.15, "the share of tokens to predict", min=1e-6, max=1, aliases=("masked_lm_prob",))
    leave_unmasked_prob: float = option(0.1, "the share of those that stay as they are", min=0, max=1)
    random_token_prob: float = option(0.1, "the share of those that become a random token", min=0, max=1)
    freq_weighted_replacement: bool = option(False, "draw random tokens by their counts")
    mask_whole_words: bool = option(False, "choose words instead of tokens")
    mask_multiple_length: int = option(1, "choose spans of N tokens or words", min=1)
    mask_stdev: float = option(0.0, "the standard deviation of a span's length", min=0, max=1e6)
    mask_max_ngram: int = option(
        0, "as in Megatron, choose runs of up to N tokens or words; 0 is off", min=0, max=64, aliases=("max_ngram",)
    )
    word_segmenter: Literal["jieba", "none"] = option("jieba", "finds the words of Chinese, for --mask-whole-words")

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()  # this class is mixed into the configs of tasks
        if self.mask_max_ngram and (self.mask_multiple_length > 1 or self.mask_stdev):
            raise UserError("--mask-max-ngram and --mask-multiple-length exclude each other. Set the first to 0.")
        if self.leave_unmasked_prob + self.random_token_prob > 1 + 1e-9:
            raise UserError("--leave-unmasked-prob and --random-token-prob add up to more than 1. Lower one.")


class Masker:
    """Chooses and corrupts the tokens of a sample, as a `MaskingConfig` says."""

    def __init__(self, cfg: MaskingConfig, tokenizer: Tokenizer) -> None:
        """The tokenizer's dictionary must have a `mask` token."""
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
        """The corrupted tokens, and the targets, which are IGNORE where nothing is to be predicted.

        The result is a pure function of `key`, 64 random bits. `protected` marks positions to leave alone.
        """
        source = np.array(tokens, np.int64)
        target = np.full(len(source), IGNORE, np.int64)
        eligible = np.ones(len(source), np.uint8) if protected is None else np.logical_not(protected).view(np.uint8)
        continues = self._words.continues(source) if self._words else np.zeros(len(source), np.uint8)
        self._rows.mask(source, target, eligible, continues, key, at_least_one)
        return source, target
