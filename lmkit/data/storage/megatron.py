"""Reading a Megatron corpus: one `.bin` and `.idx` pair of documents, which has neither splits nor a dictionary."""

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
    """Return PREFIX if `path` names a corpus as PREFIX, PREFIX.bin or PREFIX.idx. Otherwise return None."""
    given = Path(path).expanduser()
    if given.is_dir():
        return None
    prefixes = [given, given.with_suffix("")] if given.suffix in (".bin", ".idx") else [given]
    return next((prefix for prefix in prefixes if any(file.exists() for file in paths_of(prefix))), None)


class DividedCorpus(DataFolder):
    """A single corpus that acts as a data folder. Its documents are divided, in order, into train, valid and test.

    Args:
        prefix: The path of the `.bin` and `.idx` files without their suffix.
        shares: The relative sizes of the splits, from `--split`.
        tokenizer: A function that loads the tokenizer, or None to use that of the folder in which the files lie.
    """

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
        number = _SPLITS.index(split)
        first, end = edges[number], edges[number + 1]
        if first == end:
            counts = ", ".join(f"{name} {count:,}" for name, count in zip(_SPLITS, np.diff(edges), strict=False))
            raise UserError(
                f"--split {shown} gives {split} none of the {len(documents):,} documents of {self.path} ({counts}). "
                "Raise its share."
            )
        first_line = int(documents[first, 0]) if first else 0
        end_line = int(documents[end, 0]) if end < len(documents) else len(whole)
        return whole.part(first_line, end_line)
