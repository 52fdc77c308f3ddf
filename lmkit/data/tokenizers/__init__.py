"""Tokenizers turn text into the ids of their dictionary, and travel with data and checkpoints."""

from lmkit.data.tokenizers.base import (
    EncodedLines,
    Tokenizer,
    TokenizerFactory,
    load_tokenizer,
    restore_tokenizer,
    tokenizer_name_for,
)

__all__ = ["EncodedLines", "Tokenizer", "TokenizerFactory", "load_tokenizer", "restore_tokenizer", "tokenizer_name_for"]
