"""`fairseq.data.Dictionary`."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lmkit.data import dictionary
from lmkit.data.storage.folder import DICTIONARY, MANIFEST, DataFolder


class Dictionary:
    """Maps symbols to ids with fairseq's interface. The data is in `inner`, which is an lmkit `Dictionary`."""

    def __init__(
        self,
        *,
        bos: str = "<s>",
        pad: str = "<pad>",
        eos: str = "</s>",
        unk: str = "<unk>",
        extra_special_symbols: Iterable[str] | None = None,
    ) -> None:
        self.inner = dictionary.Dictionary([bos, pad, eos, unk], dictionary.FAIRSEQ_SPECIALS)
        for symbol in extra_special_symbols or ():
            self.add_symbol(symbol)
        self.nspecial = len(self)

    @classmethod
    def over(cls, inner: dictionary.Dictionary) -> Self:
        """Return a fairseq-style dictionary that shares its symbols with the lmkit dictionary `inner`."""
        wrapper = cls()
        wrapper.inner = inner
        return wrapper

    @classmethod
    def load(cls, f: str | Path) -> Self:
        """Read a `dict.txt`. In a folder from `lmkit-preprocess`, the manifest gives the ids of the special symbols."""
        path = Path(f)
        has_manifest = path.name == DICTIONARY and path.with_name(MANIFEST).exists()
        return cls.over(
            DataFolder(path.parent).tokenizer().dictionary if has_manifest else dictionary.Dictionary.load(path)
        )

    def __getattr__(self, name: str) -> Any:
        if match := re.fullmatch("(bos|pad|eos|unk)_(index|word)", name):
            index = getattr(self, match[1])()
            return index if match[2] == "index" else self[index]
        if name in ("symbols", "indices", "count"):
            return getattr(self.inner, "counts" if name == "count" else name)
        raise AttributeError(f"lmkit's fairseq.data.Dictionary has no {name}")

    def __len__(self) -> int:
        return len(self.inner)

    def __contains__(self, symbol: str) -> bool:
        return symbol in self.inner

    def __getitem__(self, index: int) -> str:
        return self.inner[index if index < len(self) else self.unk()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.inner.indices == other.inner.indices

    def bos(self) -> int:
        return self.inner.special("bos")

    def pad(self) -> int:
        return self.inner.special("pad")

    def eos(self) -> int:
        return self.inner.special("eos")

    def unk(self) -> int:
        return self.inner.special("unk")

    def index(self, sym: str) -> int:
        return self.inner.index(sym)

    def add_symbol(self, word: str, n: int = 1, overwrite: bool = False) -> int:
        index = self.inner.add_symbol(word, 0, overwrite)
        self.inner.counts[index] += n
        if word == "<mask>":
            self.inner.specials.setdefault("mask", index)
        return index

    def finalize(self, threshold: int = -1, nwords: int = -1, padding_factor: int = 8) -> None:
        counts = dict(zip(self.inner.symbols, self.inner.counts, strict=True))
        self.inner = dictionary.Dictionary.from_counts(counts, threshold, nwords, max(padding_factor, 1))

    def pad_to_multiple_(self, padding_factor: int) -> None:
        number = 0
        while len(self) % max(padding_factor, 1):
            self.add_symbol(f"madeupword{number:04d}", 0)
            number += 1

    def save(self, f: str | Path) -> None:
        Path(f).write_text(self.inner.to_text(), encoding="utf-8")

    def encode_line(
        self,
        line: str,
        line_tokenizer: Callable[[str], list[str]] = str.split,
        add_if_not_exist: bool = True,
        consumer: Callable[[str, int], None] | None = None,
        append_eos: bool = True,
        reverse_order: bool = False,
    ) -> Tensor:
        words = line_tokenizer(line)
        if reverse_order:
            words = words[::-1]
        ids = [self.add_symbol(word) if add_if_not_exist else self.index(word) for word in words]
        if consumer:
            for word, index in zip(words, ids, strict=True):
                consumer(word, index)
        if append_eos:
            ids.append(self.eos())
        return torch.tensor(ids, dtype=torch.int32)

    def string(self, tensor: Any, bpe_symbol: str | None = None, extra_symbols_to_ignore: Any = None, **_: Any) -> str:
        if getattr(tensor, "ndim", 1) == 2:
            return "\n".join(self.string(row, bpe_symbol, extra_symbols_to_ignore) for row in tensor)
        skipped = {self.bos(), self.eos(), *(extra_symbols_to_ignore or ())}
        text = " ".join(self[index] for index in map(int, tensor) if index not in skipped)
        if bpe_symbol == "sentencepiece":
            return text.replace(" ", "").replace("\u2581", " ").strip()
        return f"{text} ".replace(bpe_symbol, "").strip() if bpe_symbol else text
