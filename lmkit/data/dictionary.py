"""The dictionary, which maps symbols to ids, and fairseq's `dict.txt` format in which it is stored."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt

FAIRSEQ_SPECIALS = {"bos": 0, "pad": 1, "eos": 2, "unk": 3}
_FAIRSEQ_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]
_OVERWRITE = " #fairseq:overwrite"


class SpecialId(int):
    """The id of a special token. It is an int that can also be called, as in fairseq's `dictionary.pad()`."""

    def __call__(self) -> int:
        return int(self)


class Dictionary:
    """A vocabulary: the mapping between symbols (tokens) and their ids.

    `Dictionary()` holds only fairseq's four special symbols: `<s>`, `<pad>`, `</s>` and `<unk>`, with the ids 0 to 3. A
    pretrained tokenizer's dictionary may have its special symbols at other ids, or lack some.

    Args:
        symbols: All symbols, in the order of their ids.
        specials: With `symbols`, the id of each special token by its role: "bos", "pad", "eos", "unk" or "mask".

    Attributes:
        counts: How often each id occurs in the training text, or 0 if that is not known.
        indices: The id of each symbol.
    """

    def __init__(self, symbols: Iterable[str] | None = None, specials: Mapping[str, int] | None = None) -> None:
        self.symbols = list(_FAIRSEQ_SYMBOLS if symbols is None else symbols)
        self.counts = [0] * len(self.symbols)
        self.specials = dict(FAIRSEQ_SPECIALS if symbols is None else specials or {})
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        self._overwriting: set[int] = set()  # the ids whose lines in dict.txt end in #fairseq:overwrite

    def __len__(self) -> int:
        return len(self.symbols)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self.indices

    def __getitem__(self, index: int) -> str:
        """Return the symbol that has this id."""
        return self.symbols[index]

    def special(self, role: str) -> int:
        """Return the id of a special token, or raise a `UserError` if the dictionary has no such token.

        Args:
            role: "bos", "pad", "eos", "unk", "mask", or a role that was given to `add_special`.
        """
        if role not in self.specials:
            raise UserError(
                f"This needs a `{role}` token, and the tokenizer has none. Use another tokenizer. "
                f'A plugin can add the token in its task\'s __init__: self.dictionary.add_special("{role}", "<{role}>")'
            )
        return self.specials[role]

    @property
    def pad(self) -> SpecialId:
        """The id of the padding token, or 0 if there is none. Any id can pad, since a batch has its lengths."""
        return SpecialId(self.specials.get("pad", 0))

    @property
    def bos(self) -> SpecialId:
        """The id of the beginning-of-sentence token. Raises a `UserError` if the dictionary has none."""
        return SpecialId(self.special("bos"))

    @property
    def eos(self) -> SpecialId:
        """The id of the end-of-sentence token. Raises a `UserError` if the dictionary has none."""
        return SpecialId(self.special("eos"))

    @property
    def unk(self) -> SpecialId:
        """The id of the token for unknown symbols. Raises a `UserError` if the dictionary has none."""
        return SpecialId(self.special("unk"))

    @property
    def mask(self) -> SpecialId:
        """The id of the mask token. Raises a `UserError` if the dictionary has none; a `MaskingTask` adds it."""
        return SpecialId(self.special("mask"))

    def index(self, symbol: str) -> int:
        """Return the id of a symbol, or the id of the unknown token if the dictionary lacks the symbol.

        Args:
            symbol: A single token, spelt as in `symbols`.
        """
        return self.indices[symbol] if symbol in self.indices else self.special("unk")

    def add_symbol(self, symbol: str, count: int = 0, overwrite: bool = False) -> int:
        """Append a symbol if the dictionary lacks it, and return its id.

        Args:
            symbol: The symbol.
            count: How often a new symbol occurs in the training text.
            overwrite: Append the symbol even if it is present. `index` then returns the new id.
        """
        if overwrite:
            self._overwriting.add(len(self.symbols))
        if overwrite or symbol not in self.indices:
            self.indices[symbol] = len(self.symbols)
            self.symbols.append(symbol)
            self.counts.append(count)
        return self.indices[symbol]

    def add_special(self, role: str, symbol: str) -> int:
        """Make sure that the dictionary has a special token for a role, and return its id.

        Args:
            role: The name under which `special` finds the token, such as "mask".
            symbol: The symbol to use if the role has no token yet. It is appended if the dictionary lacks it.
        """
        if role not in self.specials:
            self.specials[role] = self.add_symbol(symbol)
        return self.specials[role]

    def adopt_specials(self, other: "Dictionary") -> None:
        """Append the special tokens that a task has added to a copy of this dictionary, such as `<mask>`.

        Args:
            other: The copy. If it differs in any other way, nothing is changed.
        """
        roles = {index: role for role, index in other.specials.items()}
        if other.symbols[: len(self)] == self.symbols and roles.keys() >= set(range(len(self), len(other))):
            for index in range(len(self), len(other)):
                self.add_special(roles[index], other[index])

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], threshold: int = 0, size: int = -1, padding_factor: int = 8
    ) -> Self:
        """Build a dictionary as fairseq does: the four special symbols, then the others from most to least frequent.

        Args:
            counts: How often each symbol occurs. Symbols with equal counts are sorted by code point.
            threshold: Leave out symbols that occur less often than this.
            size: The most symbols to keep, including the special ones, or -1 to keep all.
            padding_factor: Append filler symbols (`madeupword0000`, ...) until the size is a multiple of this.
        """
        dictionary = cls()
        ranked = sorted(
            (-n, symbol) for symbol, n in counts.items() if n >= threshold and symbol not in _FAIRSEQ_SYMBOLS
        )
        if size > 0:
            ranked = ranked[: max(size - len(dictionary), 0)]
        dictionary.symbols += [symbol for _, symbol in ranked]
        dictionary.counts += [-negated for negated, _ in ranked]
        dictionary.indices = {symbol: index for index, symbol in enumerate(dictionary.symbols)}
        filler = 0
        while len(dictionary) % padding_factor:
            dictionary.add_symbol(f"madeupword{filler:04d}")
            filler += 1
        return dictionary

    @property
    def is_fairseq(self) -> bool:
        """Whether the dictionary starts with fairseq's four special symbols, which `dict.txt` then leaves out."""
        return self.symbols[:4] == _FAIRSEQ_SYMBOLS and FAIRSEQ_SPECIALS.items() <= self.specials.items()

    @classmethod
    def load(cls, path: Path, specials: Mapping[str, int] | None = None) -> Self:
        """Read a `dict.txt`, which has a symbol and its count on each line.

        Args:
            path: The file.
            specials: The id of each special token by its role, if the file lists those tokens too. By default,
                fairseq's four special symbols are put before the symbols of the file.
        """
        dictionary = cls() if specials is None else cls([], specials)
        lines = list(TextFile(path).lines())
        while lines and not lines[-1][1].strip():
            lines.pop()
        if not lines:
            raise UserError(f"{path} is empty. A dictionary has one `symbol count` on each line.")
        for number, line in lines:
            line = line.rstrip()
            entry = line.removesuffix(_OVERWRITE)
            symbol, _, count = entry.rpartition(" ")
            if not symbol or not re.fullmatch(r"-?[0-9]{1,18}", count):
                raise UserError(f"{path}, line {number} is not `symbol count`: {_diagnose(line)}")
            if symbol in dictionary and entry == line:
                raise UserError(
                    f"{path}, line {number}: {excerpt(symbol)} is a duplicate; it already has id "
                    f"{dictionary.indices[symbol]}. Remove the line, or end it with `{_OVERWRITE}`."
                )
            dictionary.add_symbol(symbol, int(count), overwrite=entry != line)
        return dictionary

    def to_text(self) -> str:
        """Return the contents of this dictionary's `dict.txt`."""
        lines = [f"{symbol} {count}\n" for symbol, count in zip(self.symbols, self.counts, strict=True)]
        repeated = set(self._overwriting)
        if len(self.indices) < len(self):
            first = {symbol: index for index, symbol in reversed(list(enumerate(self.symbols)))}
            repeated |= set(range(len(self))) - set(first.values())
        for index in repeated:
            lines[index] = f"{lines[index][:-1]}{_OVERWRITE}\n"
        return "".join(lines[4:] if self.is_fairseq else lines)

    def state_dict(self) -> dict[str, Any]:
        """Return the symbols, counts and special ids as plain lists and dicts, for a checkpoint."""
        return {"symbols": list(self.symbols), "counts": list(self.counts), "specials": dict(self.specials)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore a dictionary from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        dictionary = cls(state["symbols"], state["specials"])
        dictionary.counts = list(state["counts"])
        return dictionary

    def fingerprint(self, size: int | None = None) -> str:
        """Return a short hash of the symbols and their order.

        Args:
            size: Hash only this many first symbols. By default all are hashed.
        """
        return hashlib.sha256(json.dumps(self.symbols[:size]).encode()).hexdigest()[:16]

    def difference(self, other: "Dictionary") -> str | None:
        """Describe the first difference from another dictionary, for an error message. Return None if there is none.

        Args:
            other: The dictionary to compare with. Only the symbols and their ids are compared.
        """
        for index, (ours, theirs) in enumerate(zip(self.symbols, other.symbols, strict=False)):
            if ours != theirs:
                return f"id {index} is {excerpt(ours)} against {excerpt(theirs)}"
        return None if len(self) == len(other) else f"{len(self):,} symbols against {len(other):,}"


def is_filler(symbol: str) -> bool:
    """Return whether a symbol only fills an id that no token has, as those that pad a vocabulary to a round size do."""
    return re.fullmatch(r"madeupword\d{4,}", symbol) is not None


def storable(symbol: str) -> str:
    """Return a tokenizer's symbol with its line breaks spelt out, so that it fits on one line of `dict.txt`."""
    return symbol.replace("\n", "<LF>").replace("\r", "<CR>")


def _diagnose(line: str) -> str:
    """Quote a malformed line of a `dict.txt`, with a guess at what kind of file the user has given instead."""
    guesses = {
        r"": "it is blank. Remove it, or later ids would shift.",
        r'\s*(\{|\[\s*("|$)).*': "this seems to be a JSON vocabulary. Write one `symbol count` a line.",
        r".*\t-?\d+\.\d.*|<unk>\t0": "this seems to be a SentencePiece .vocab. Give its .model to --tokenizer.",
        r".*\t-?\d+": "a tab stands before the count. Use a space.",
        r"\s*\d+\s+\S+": "the count comes first, as from `uniq -c`. Swap the two columns.",
        r"\S+": "this seems to be a vocabulary without counts, such as WordPiece's. Give it to --tokenizer.",
    }
    hint = next((text for pattern, text in guesses.items() if re.fullmatch(pattern, line[:1000])), "mend the line.")
    return f"{excerpt(line)}; {hint}"
