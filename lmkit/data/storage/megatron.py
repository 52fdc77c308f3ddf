"""Megatron's corpora: one `.bin` and `.idx` with documents, and neither splits nor a dictionary."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lmkit.data.storage.folder import DICTIONARY, DataFolder, MissingSplit
from lmkit.data.storage.indexed import IndexedArrays, paths_of
from lmkit.data.tokenizers import Tokenizer
from lmkit.errors import UserError

DEFAULT_SHARES = (969.0, 30.0, 1.0)
_SPLITS = ("train", "valid", "test")


def prefix_of(path: str) -> Path | None:
    """The prefix that `path` is, with or without a suffix. None for a folder."""
    bare = Path(path).expanduser()
    if bare.is_dir():
        return None
    prefixes = [bare, bare.with_suffix("")] if bare.suffix in (".bin", ".idx") else [bare]
    return next((prefix for prefix in prefixes if any(file.exists() for file in paths_of(prefix))), None)


class DividedCorpus(DataFolder):
    """One file, as a data folder whose splits are runs of its documents."""

    def __init__(self, prefix: Path, shares: tuple[float, ...], tokenizer: Callable[[], Tokenizer] | None) -> None:
        self.path, self.manifest, self._shares, self._tokenizer = prefix, None, shares, tokenizer
        self.has_dictionary = (prefix.parent / DICTIONARY).exists() and tokenizer is None

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer:
            return self._tokenizer()
        if not self.has_dictionary:
            raise UserError(
                f"{self.path} holds only ids. Say what they mean: --tokenizer hf:NAME, vocab.txt or FILE.model"
            )
        return DataFolder(self.path.parent).tokenizer()

    def splits(self) -> list[str]:
        return [name for name, share in zip(_SPLITS, self._shares, strict=False) if share]

    def has(self, split: str) -> bool:
        return split in self.splits()

    def open(self, split: str, vocab_size: int | None = None) -> IndexedArrays:
        whole = IndexedArrays(self.path, vocab_size)
        documents, shown = whole.documents(), ",".join(f"{share:g}" for share in self._shares)
        if not self.has(split):
            raise MissingSplit(
                f"--split {shown} gives {self.path} the splits {', '.join(self.splits())}, and no {split!r}."
            )
        edges = [round(len(documents) * share / sum(self._shares)) for share in np.cumsum([0, *self._shares])]
        first, end = edges[_SPLITS.index(split) :][:2]
        if first == end:
            counts = ", ".join(f"{name} {count:,}" for name, count in zip(_SPLITS, np.diff(edges), strict=False))
            raise UserError(
                f"--split {shown} gives {split} none of the {len(documents):,} documents of {self.path} ({counts}). "
                "Raise its share."
            )
        return whole.part(
            int(documents[first, 0]) if first else 0, int(documents[end, 0]) if end < len(documents) else len(whole)
        )
