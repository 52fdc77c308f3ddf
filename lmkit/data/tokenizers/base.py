"""The base class of tokenizers, and the lookup of the tokenizer that `--tokenizer` names."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from lmkit.config.fields import options_of
from lmkit.data.dictionary import Dictionary
from lmkit.data.readers.corpus import Corpus
from lmkit.errors import UserError
from lmkit.registry import TOKENIZERS
from lmkit.renamed import KeepsOldNames

# The flags of `Tokenizer.word_joins`: a token is in the same word as the previous token, or as the next.
JOINS_PREVIOUS = 1
JOINS_NEXT = 2


class EncodedLines(NamedTuple):
    """The token ids of several lines of text."""

    ids: np.ndarray  # the ids of all lines concatenated, each line ending in the end-of-sentence id: [tokens]
    sizes: np.ndarray  # the number of ids of each line, [lines]
    unknown: int  # how many tokens the dictionary lacked


class Tokenizer(KeepsOldNames, abc.ABC):
    """The base class of tokenizers, which convert between text and the ids of a `Dictionary`.

    A subclass implements `build`, `encode` and `decode`, and is registered with `register_tokenizer`. lmkit restores a
    tokenizer from a data folder or a checkpoint by calling its class with the two arguments below.

    Args:
        dictionary: The symbols and their ids.
        files: Everything else that the tokenizer needs, such as a trained model, as bytes by file name.

    Attributes:
        special_tokens_around: The ids that a pretrained tokenizer puts before a text, and those that it puts after.
            None lets the task choose them.
        separator: The ids that a pretrained tokenizer puts between the two texts of a pair, or None likewise.
    """

    special_tokens_around: tuple[list[int], list[int]] | None = None
    separator: list[int] | None = None
    _source_side: "Tokenizer | None" = None  # set when it is borrowed from a checkpoint that has a source tokenizer
    _renamed: ClassVar = {"frame": "special_tokens_around"}

    def __init__(self, dictionary: Dictionary, files: Mapping[str, bytes]) -> None:
        self.dictionary = dictionary
        self._files = dict(files)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dictionary, self._files)

    @classmethod
    @abc.abstractmethod
    def build(cls, cfg: Any, corpus: Corpus | None, workers: int) -> Self:
        """Train a new tokenizer on the corpus, or load the one that the options name.

        Args:
            cfg: The options, in the dataclass that the tokenizer was registered with.
            corpus: The training text, or None if there is none. `corpus.chunks(title)` yields it as UTF-8 lines.
            workers: The number of threads that may be used.
        """

    @classmethod
    def recognises(cls, source: str) -> bool:
        """Return whether this class can load the file or name that the user has given to `--tokenizer`.

        Args:
            source: The value of `--tokenizer`. If it is recognised, `build` gets it as `cfg.tokenizer_source`.
        """
        return False

    @property
    def name(self) -> str:
        """The name under which this tokenizer's class is registered."""
        loaded = filter(TOKENIZERS.is_loaded, TOKENIZERS.names())
        return next(name for name in loaded if TOKENIZERS[name].target is type(self))

    def files(self) -> dict[str, bytes]:
        """Return the files that are stored with the dictionary to restore this tokenizer, as bytes by name."""
        return dict(self._files)

    @property
    def is_lossless(self) -> bool:
        """Whether decoding restores any text without unknown tokens exactly. Bits per byte are reported only then."""
        return False

    def for_sources(self) -> "Tokenizer":
        """Return the tokenizer for an encoder-decoder's source texts. By default this one serves both sides."""
        return self

    def prepare(self, corpus: Corpus) -> None:
        """Look at a split's text before preprocessing encodes it. By default this does nothing.

        Args:
            corpus: The split's text.
        """

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the token ids of a text, without special tokens.

        Args:
            text: One line of text.
        """

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that token ids stand for.

        Args:
            ids: The ids, without the special tokens that a task puts around a text.
        """

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the token ids of a text, and each token's start and end (exclusive) among the text's characters.

        Tasks that predict spans need this method. By default it raises a `UserError`.

        Args:
            text: One line of text.
        """
        raise UserError(f"--tokenizer {self.name} cannot tell where its tokens stand in a text. Use another.")

    def encode_around(self, parts: Sequence[str], special: int) -> list[int]:
        """Return the token ids of a line that has a special token, such as a mask, at some places.

        Args:
            parts: The pieces of text before, between and after those places.
            special: The id to put between each two pieces.
        """
        ids: list[int] = []
        for number, part in enumerate(parts):
            if number > 0:
                ids.append(special)
            ids += self.encode(part)
        return ids

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        """Encode many lines, and end each with the end-of-sentence id. Override this to make preprocessing faster.

        Several threads call this method at once.

        Args:
            chunk: Lines in UTF-8, each ending in a line feed.

        Returns:
            All ids concatenated [tokens], the number of ids of each line [lines], and the number of unknown tokens.
        """
        eos = self.dictionary.special("eos")
        lines = [[*self.encode(line), eos] for line in chunk.decode().split("\n")[:-1]]
        ids = np.fromiter(itertools.chain.from_iterable(lines), np.int32)
        unknown = np.count_nonzero(ids == self.dictionary.specials.get("unk", -1))
        return EncodedLines(ids, np.fromiter(map(len, lines), np.int32), int(unknown))

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        """Encode one very long line, and yield in parts the ids that `encode_lines` would give.

        A tokenizer that knows where a line can be cut overrides this method to save memory.
        """
        yield self.encode_lines(line)

    def _encode_as_one_line(self, parts: Iterable[bytes]) -> Iterator[EncodedLines]:
        """Encode the parts of one line separately. Only the last part, which ends in a line feed, gets an end token."""
        for part in parts:
            if part.endswith(b"\n"):
                yield self.encode_lines(part)
            else:
                ids, sizes, unknown = self.encode_lines(part + b"\n")
                yield EncodedLines(ids[:-1], sizes - 1, unknown)

    def word_joins(self) -> np.ndarray:
        """Return flags for each id, [vocabulary], that say how tokens form words, for whole-word masking.

        Bit 0 (the value 1) is set if a token continues the word of the previous token, like `##ing`. Bit 1 (the value
        2) is set if its word goes on in the next token, like `walk@@`. By default each token is a word.
        """
        return np.zeros(len(self.dictionary), np.uint8)


TokenizerFactory = Callable[[Corpus | None], Tokenizer]


@dataclasses.dataclass
class TokenizerMaker:
    """The `TokenizerFactory` of `lmkit-preprocess`, which builds the tokenizer that the user's options describe."""

    name: str  # the tokenizer's registered name
    cfg: Any  # its options
    workers: int
    is_used: bool = False
    extend: Callable[[Tokenizer], Tokenizer] | None = None  # adds the tokens of `--add-tokens`

    def __call__(self, corpus: Corpus | None) -> Tokenizer:
        """Train the tokenizer on the corpus, or load it."""
        self.is_used = True
        tokenizer: Tokenizer = TOKENIZERS[self.name].target.build(self.cfg, corpus, self.workers)
        return self.extend(tokenizer) if self.extend else tokenizer

    def takes(self, name: str) -> bool:
        """Return whether the tokenizer has an option of this name."""
        config: type = type(self.cfg)
        return any(name in option.names for option in options_of(config).values())

    def with_options(self, **changes: Any) -> "TokenizerMaker":
        """Return a maker of the same kind of tokenizer with some other options, such as those of a second language."""
        self.is_used = True
        return dataclasses.replace(self, cfg=dataclasses.replace(self.cfg, **changes))


def needs_corpus(corpus: Corpus | None, instead: str) -> Corpus:
    """Return the training text, or raise a `UserError` that names the ways to a dictionary, `instead` among them."""
    if corpus is None:
        raise UserError(
            "There is no training text to build a dictionary from. To use the tokenizer of the model that will read "
            f"the data, add --tokenizer MODEL. Or give --trainpref FILE, or {instead}."
        )
    return corpus


def restore_tokenizer(name: str, dictionary: Dictionary, files: Mapping[str, bytes]) -> Tokenizer:
    """Recreate a stored tokenizer from its registered name, its dictionary and its files."""
    tokenizer: Tokenizer = TOKENIZERS[name].target(dictionary, files)
    return tokenizer


def tokenizer_name_for(source: str) -> str:
    """Return the registered name of the tokenizer for `--tokenizer SOURCE`, where SOURCE is a name or a file."""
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
    """Load the trained tokenizer that `--tokenizer SOURCE` names, such as a file or `hf:NAME`."""
    entry = TOKENIZERS[tokenizer_name_for(source)]
    if entry.name == source:
        raise UserError(f"--tokenizer {source} is a kind of tokenizer. Name a trained one: hf:NAME, or its file.")
    tokenizer: Tokenizer = entry.target.build(entry.options()(tokenizer_source=source), None, 1)
    return tokenizer
