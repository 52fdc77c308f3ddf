"""What every tokenizer offers."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from lmkit.data.dictionary import Dictionary
from lmkit.data.readers.corpus import Corpus
from lmkit.errors import UserError
from lmkit.registry import TOKENIZERS
from lmkit.renamed import KeepsOldNames

# Bits of `Tokenizer.word_joins`.
JOINS_PREVIOUS = 1
JOINS_NEXT = 2


class EncodedLines(NamedTuple):
    ids: np.ndarray  # all lines end to end, each closed by the end-of-sentence id
    sizes: np.ndarray  # of each line
    unknown: int  # how many tokens the dictionary lacked


class Tokenizer(KeepsOldNames, abc.ABC):
    """The base of tokenizers: text to the ids of a `Dictionary`, and back."""

    # The ids that a pretrained tokenizer puts before and after a text, and between the two texts of a pair.
    special_tokens_around: tuple[list[int], list[int]] | None = None
    separator: list[int] | None = None
    _renamed: ClassVar = {"frame": "special_tokens_around"}

    def __init__(self, dictionary: Dictionary, files: Mapping[str, bytes]) -> None:
        """A tokenizer is its dictionary and its files: the two restore it from data or from a checkpoint."""
        self.dictionary = dictionary
        self._files = dict(files)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dictionary, self._files)

    @classmethod
    @abc.abstractmethod
    def build(cls, cfg: Any, corpus: Corpus | None, workers: int) -> Self:
        """Train on the corpus, or load what the config names."""

    @classmethod
    def recognises(cls, source: str) -> bool:
        """Whether `--tokenizer SOURCE` is this kind. Its config then gets it as `tokenizer_source`."""
        return False

    @property
    def name(self) -> str:
        loaded = filter(TOKENIZERS.is_loaded, TOKENIZERS.names())
        return next(name for name in loaded if TOKENIZERS[name].target is type(self))

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @property
    def is_lossless(self) -> bool:
        """Whether decoding gives back any text that has no unknown token, so that bits per byte mean something."""
        return False

    def prepare(self, corpus: Corpus) -> None:
        """Called before each split is encoded."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of one line, without special tokens."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of ordinary ids."""

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a text, with the [start, end) of each in its characters."""
        raise UserError(f"--tokenizer {self.name} cannot tell where its tokens stand in a text. Use another.")

    def encode_around(self, parts: Sequence[str], special: int) -> list[int]:
        """The ids of one line that has the token `special`, such as a mask, between its `parts`."""
        return [token for part in parts for token in (special, *self.encode(part))][1:]

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        """Encode UTF-8 lines that each end in LF. Several threads call this at once."""
        eos = self.dictionary.special("eos")
        lines = [[*self.encode(line), eos] for line in chunk.decode().split("\n")[:-1]]
        ids = np.fromiter(itertools.chain.from_iterable(lines), np.int32)
        unknown = np.count_nonzero(ids == self.dictionary.specials.get("unk", -1))
        return EncodedLines(ids, np.fromiter(map(len, lines), np.int32), int(unknown))

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        """Encode one very long line, in parts whose ids joined are those of `encode_lines`.

        A tokenizer that knows where a line can be cut overrides this, and so needs little memory.
        """
        yield self.encode_lines(line)

    def _encode_as_one_line(self, parts: Iterable[bytes]) -> Iterator[EncodedLines]:
        """`_encode_long_line` for parts of a line that can be encoded apart. The last ends in the line feed."""
        for part in parts:
            if part.endswith(b"\n"):
                yield self.encode_lines(part)
            else:
                ids, sizes, unknown = self.encode_lines(part + b"\n")
                yield EncodedLines(ids[:-1], sizes - 1, unknown)

    def word_joins(self) -> np.ndarray:
        """For each id, the JOINS_* bits that say which neighbours are in the same word."""
        return np.zeros(len(self.dictionary), np.uint8)


TokenizerFactory = Callable[[Corpus | None], Tokenizer]


def needs_corpus(corpus: Corpus | None, instead: str) -> Corpus:
    if corpus is None:
        raise UserError(f"The dictionary is built from the training text. Give --trainpref FILE, or {instead}.")
    return corpus


def restore_tokenizer(name: str, dictionary: Dictionary, files: Mapping[str, bytes]) -> Tokenizer:
    tokenizer: Tokenizer = TOKENIZERS[name].target(dictionary, files)
    return tokenizer


def tokenizer_name_for(source: str) -> str:
    """The registered tokenizer that `--tokenizer SOURCE` means: a name, or a file that one recognises."""
    if source not in TOKENIZERS:
        for name in TOKENIZERS.names():
            if TOKENIZERS[name].target.recognises(source):
                return name
        if "/" in source and not Path(source).exists():
            raise UserError(f"--tokenizer {source} does not exist. For one on the Hugging Face hub, write hf:{source}.")
        if Path(source).exists():
            raise UserError(f"--tokenizer {source} is no kind of tokenizer file that lmkit reads. See --help.")
    return TOKENIZERS[source].name


def load_tokenizer(source: str) -> Tokenizer:
    """The trained tokenizer that `--tokenizer SOURCE` names."""
    entry = TOKENIZERS[tokenizer_name_for(source)]
    if entry.name == source:
        raise UserError(f"--tokenizer {source} is a kind of tokenizer. Name a trained one: hf:NAME, or its file.")
    tokenizer: Tokenizer = entry.target.build(entry.options()(tokenizer_source=source), None, 1)
    return tokenizer
