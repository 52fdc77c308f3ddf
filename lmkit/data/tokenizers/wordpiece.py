"""The `wordpiece` tokenizer, for BERT's `vocab.txt`: one token on each line, whose id is the line's number from 0."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lmkit.config import option
from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.long_lines import decoded_parts
from lmkit.data.readers.text import TextFile
from lmkit.data.tokenizers.base import EncodedLines
from lmkit.data.tokenizers.huggingface import TOKENIZER_FILE, HuggingFaceTokenizer, dictionary_of
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer
from lmkit.errors import UserError, import_extra
from lmkit.messages import excerpt, notice
from lmkit.registry import register_tokenizer

_SPECIALS = {
    "unk": ("[UNK]", "<unk>"),
    "bos": ("[CLS]", "<s>"),
    "eos": ("[SEP]", "</s>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
}


@dataclass
class WordPieceConfig:
    """The options of the `wordpiece` tokenizer."""

    tokenizer_source: str = option("", "the path of a WordPiece vocab.txt; the same as giving it to --tokenizer")
    lowercase: bool | None = option(
        None,
        "convert the text to lower case and strip its accents (default: on if the vocabulary has no capital letters)",
    )
    pretokenized: bool | None = option(
        None,
        "read the text as WordPiece tokens that are already separated by spaces (default: detected from the start "
        "of the text)",
    )


@register_tokenizer("wordpiece", dataclass=WordPieceConfig)
class WordPieceTokenizer(HuggingFaceTokenizer):
    """BERT's WordPiece tokenizer, from a `vocab.txt`."""

    reads_tokens = False  # the value of --pretokenized; it applies only during preprocessing

    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.lower().endswith(".txt") and not Path(source).name.startswith("dict.")

    @classmethod
    def build(cls, cfg: Any, corpus: Corpus | None, workers: int) -> Self:
        if not cfg.tokenizer_source:
            raise UserError("lmkit does not train a WordPiece tokenizer. Name its vocabulary: --tokenizer vocab.txt")
        tokenizers = import_extra("tokenizers", "huggingface", "A WordPiece vocabulary")
        tokens = _read_vocabulary(Path(cfg.tokenizer_source).expanduser())
        vocabulary = {token: index for index, token in enumerate(tokens)}
        names = {}
        for role, spellings in _SPECIALS.items():
            if known := [name for name in spellings if name in vocabulary]:
                names[role] = known[0]
            elif role != "mask":  # a task that masks adds the mask token itself
                bert_spelling, fairseq_spelling = spellings
                names[role] = bert_spelling if names.get("unk") == "[UNK]" else fairseq_spelling
                vocabulary[names[role]] = max(vocabulary.values()) + 1
                notice(f"{cfg.tokenizer_source} has no {names[role]}, so it gets the id {vocabulary[names[role]]}.")
        words = [token for token in tokens if token[:1] + token[-1:] not in ("[]", "<>")]
        lowercase = cfg.lowercase
        if lowercase is None:
            lowercase = not any("A" <= char <= "Z" for char in "".join(words))
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=names["unk"]))
        backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        backend.decoder = tokenizers.decoders.WordPiece()
        backend.add_special_tokens(list(names.values()))
        first, last = ((names[role], vocabulary[names[role]]) for role in ("bos", "eos"))
        backend.post_processor = tokenizers.processors.BertProcessing(last, first)
        dictionary = dictionary_of(vocabulary, {role: vocabulary[name] for role, name in names.items()})
        tokenizer = cls(dictionary, {TOKENIZER_FILE: backend.to_str().encode()})
        tokenizer.reads_tokens = cfg.pretokenized
        return tokenizer

    def prepare(self, corpus: Corpus) -> None:
        """Detect whether the text is already split into WordPiece tokens, unless the user has said so."""
        if self.reads_tokens is None:
            words = next(decoded_parts(next(corpus.chunks("Reading"), b"")), "").split()
            pieces = [word for word in words if word.startswith("##") and len(word) > 2]
            known = sum(word in self.dictionary for word in words)
            self.reads_tokens = any(piece in self.dictionary for piece in pieces) and known >= 0.98 * len(words)
            if self.reads_tokens:
                notice("The text is already cut into WordPiece tokens, and is read so. --no-pretokenized cuts it anew.")

    @functools.cached_property
    def _whitespace(self) -> WhitespaceTokenizer:
        return WhitespaceTokenizer(self.dictionary, {})

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        return self._whitespace.encode_lines(chunk) if self.reads_tokens else super().encode_lines(chunk)

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        return self._whitespace._encode_long_line(line) if self.reads_tokens else super()._encode_long_line(line)


def _read_vocabulary(path: Path) -> list[str]:
    lines = [line.strip(" \t") for _, line in TextFile(path).lines()]
    while lines and not lines[-1]:
        lines.pop()
    if not lines:
        raise UserError(f"{path} is empty. A WordPiece vocabulary has one token on each line.")
    for number, line in enumerate(lines, 1):
        if not line or " " in line or "\t" in line:
            hint = "A dictionary with counts goes to --srcdict." if line else "Remove it; later ids then shift."
            raise UserError(f"{path}, line {number} is not one token: {excerpt(line)}. {hint}")
    if repeated := len(lines) - len(set(lines)):
        notice(f"{path} repeats {repeated} tokens. As in BERT, each gets the id of its last line.")
    return lines
