"""Symbols and their ids, in fairseq's `dict.txt` format."""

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
    """A new dictionary holds fairseq's four special symbols. Another may have them at any id, or lack them.

    `specials` maps a role (`bos`, `pad`, `eos`, `unk`, `mask`) to its id.
    """

    def __init__(self, symbols: Iterable[str] | None = None, specials: Mapping[str, int] | None = None) -> None:
        self.symbols = list(_FAIRSEQ_SYMBOLS if symbols is None else symbols)
        self.counts = [0] * len(self.symbols)
        self.specials = dict(FAIRSEQ_SPECIALS if symbols is None else specials or {})
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        self._flagged: set[int] = set()

    def __len__(self) -> int:
        return len(self.symbols)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self.indices

    def __getitem__(self, index: int) -> str:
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
        """The symbol's id, or that of the unknown symbol."""
        return self.indices[symbol] if symbol in self.indices else self.special("unk")

    def add_symbol(self, symbol: str, count: int = 0, overwrite: bool = False) -> int:
        """The id of the symbol, which is appended if it is new, or if `overwrite` gives it a second row."""
        if overwrite:
            self._flagged.add(len(self.symbols))
        if overwrite or symbol not in self.indices:
            self.indices[symbol] = len(self.symbols)
            self.symbols.append(symbol)
            self.counts.append(count)
        return self.indices[symbol]

    def add_special(self, role: str, symbol: str) -> int:
        """The id of a role, for which `symbol` is appended unless the dictionary has either."""
        if role not in self.specials:
            self.specials[role] = self.add_symbol(symbol)
        return self.specials[role]

    def adopt_specials(self, other: "Dictionary") -> None:
        """Take on the special symbols that a task has appended to a copy of this dictionary."""
        roles = {index: role for role, index in other.specials.items()}
        if other.symbols[: len(self)] == self.symbols and roles.keys() >= set(range(len(self), len(other))):
            for index in range(len(self), len(other)):
                self.add_special(roles[index], other[index])

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], threshold: int = 0, size: int = -1, padding_factor: int = 8
    ) -> Self:
        """Symbols by falling count, ties by code point. `size` includes the specials but not the filler."""
        dictionary = cls()
        ranked = sorted(
            (-n, symbol) for symbol, n in counts.items() if n >= threshold and symbol not in _FAIRSEQ_SYMBOLS
        )
        ranked = ranked[: max(size - len(dictionary), 0)] if size > 0 else ranked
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
        """Whether it starts with fairseq's four specials, which `dict.txt` then leaves out."""
        return self.symbols[:4] == _FAIRSEQ_SYMBOLS and FAIRSEQ_SPECIALS.items() <= self.specials.items()

    @classmethod
    def load(cls, path: Path, specials: Mapping[str, int] | None = None) -> Self:
        """Read `symbol count` lines. With `specials`, the file lists every symbol, the special ones too."""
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
        lines = [f"{symbol} {count}\n" for symbol, count in zip(self.symbols, self.counts, strict=True)]
        repeated = set(self._flagged)
        if len(self.indices) < len(self):
            first = {symbol: index for index, symbol in reversed(list(enumerate(self.symbols)))}
            repeated |= set(range(len(self))) - set(first.values())
        for index in repeated:
            lines[index] = f"{lines[index][:-1]}{_OVERWRITE}\n"
        return "".join(lines[4:] if self.is_fairseq else lines)

    def state_dict(self) -> dict[str, Any]:
        return {"symbols": list(self.symbols), "counts": list(self.counts), "specials": dict(self.specials)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        dictionary = cls(state["symbols"], state["specials"])
        dictionary.counts = list(state["counts"])
        return dictionary

    def fingerprint(self, size: int | None = None) -> str:
        """A digest of the first `size` symbols and their order."""
        return hashlib.sha256(json.dumps(self.symbols[:size]).encode()).hexdigest()[:16]

    def difference(self, other: "Dictionary") -> str | None:
        """The first way in which `other` gives ids another meaning, as "X against Y"."""
        for index, (ours, theirs) in enumerate(zip(self.symbols, other.symbols, strict=False)):
            if ours != theirs:
                return f"id {index} is {excerpt(ours)} against {excerpt(theirs)}"
        return None if len(self) == len(other) else f"{len(self):,} symbols against {len(other):,}"


def storable(symbol: str) -> str:
    """A tokenizer's symbol, spelt so that it fits on one line of `dict.txt`."""
    return symbol.replace("\n", "<LF>").replace("\r", "<CR>")


def _diagnose(line: str) -> str:
    guesses = {
        r"": "it is blank. Remove it, or later ids would shift.",
        r'\s*(\{|\[\s*("|$)).*': "this seems to be a JSON vocabulary. Write one `symbol count` a line.",
        r".*\t-?\d+\.\d.*|<unk>\t0": "this seems to be a SentencePiece .vocab. Give its .model to --tokenizer.",
        r".*\t-?\d+": "a tab stands before the count. Use a space.",
        r"\s*\d+\s+\S+": "the count comes first, as from `uniq -c`. Swap the two columns.",
        r"\S+": "this seems to be a vocabulary without counts, such as WordPiece's. Give it to --tokenizer.",
    }
    cure = next((text for pattern, text in guesses.items() if re.fullmatch(pattern, line[:1000])), "mend the line.")
    return f"{excerpt(line)}; {cure}"
