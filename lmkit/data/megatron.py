"""Megatron's corpora: one `.bin` and `.idx` with documents, and neither splits nor a dictionary."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lmkit.data.folder import DICTIONARY, DataFolder, MissingSplit
from lmkit.data.indexed import IndexedArrays, paths_of
from lmkit.data.indexed_writer import IndexedWriter
from lmkit.data.tokenizers import EncodedLines, Tokenizer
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


def add_documents(
    writer: IndexedWriter, lines: EncodedLines, eos: int, append_eod: bool, held: np.ndarray | None
) -> np.ndarray | None:
    """Megatron's layout has no end tokens and no blank lines.

    Returns the last sequence if its document may go on, and so is not written yet. That comes back as `held`.
    """
    is_last = np.zeros(len(lines.ids), bool)
    is_last[np.cumsum(lines.sizes) - 1] = True
    has_eos = lines.ids[is_last] == eos  # not with --keep-newlines
    blank = lines.sizes == 1
    ids = lines.ids[~(is_last & np.repeat(has_eos | blank, lines.sizes))]
    sizes = lines.sizes - (has_eos | blank)
    if held is not None:
        ids, sizes = np.concatenate([held, ids]), np.insert(sizes, 0, len(held))
    held = ids[len(ids) - sizes[-1] :] if len(sizes) and sizes[-1] else None
    closes = np.append(sizes[1:] == 0, False)[: len(sizes)][sizes > 0]
    sizes = sizes[sizes > 0]
    if held is not None:
        ids, sizes, closes = ids[: -len(held)], sizes[:-1], closes[:-1]
    if append_eod:
        ids, sizes = np.insert(ids, np.cumsum(sizes)[closes], eos), sizes + closes
    first = writer.count
    writer.add(ids, sizes)
    writer.end_documents(first + 1 + np.flatnonzero(closes))
    return held
