"""Tokenizers, which turn text into the ids of a dictionary. A tokenizer is stored with the data and in checkpoints."""

from lmkit.data.tokenizers.base import (
    EncodedLines,
    Tokenizer,
    TokenizerFactory,
    load_tokenizer,
    restore_tokenizer,
    tokenizer_name_for,
)

__all__ = ["EncodedLines", "Tokenizer", "TokenizerFactory", "load_tokenizer", "restore_tokenizer", "tokenizer_name_for"]
