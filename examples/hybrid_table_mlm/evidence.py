"""Tokenizing and storing tables and passages, which are called evidence because answers are found in them.

Both tasks store each table and passage once, in memory-mapped arrays.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import lmkit

from .ranks import MAX_RANK

WRAP = 128  # row and column ids wrap around at this number
TYPES = 7
SEGMENT, COLUMN, ROW, RANK, INVERSE_RANK = 0, 1, 2, 4, 5  # indices into a token's type ids, in TAPAS's order


def entity_id(entity: str) -> int:
    """Return a 63-bit hash of an entity's name, which identifies the entity in stored data."""
    return int.from_bytes(hashlib.blake2b(entity.encode(errors="replace"), digest_size=8).digest()) >> 1


@dataclasses.dataclass
class Encoded:
    """A passage or a table as token ids, with each token's place in the text."""

    text: str  # for a table, one cell on each line
    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2]: each token's start and end in `text`
    cell_starts: list[int]  # where each cell starts in `text`, row by row
    cell_edges: list[int]  # where each cell starts in `ids`, and where the last one ends

    def spans(self, characters: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Convert [start, end) spans of characters to [first, end) spans of tokens."""
        return lmkit.token_spans(self.text, self.offsets, characters)


class TextEncoder:
    """Tokenizes passages and tables."""

    def __init__(self, tokenizer: lmkit.Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Byte-level tokenizers have learnt words with a leading space, so each cell gets one.
        spaced, bare = tokenizer.encode(" the"), tokenizer.encode("the")
        self._before_cell = " " if spaced != bare and len(spaced) <= len(bare) else ""
        self._specials = [index for role, index in tokenizer.dictionary.specials.items() if role != "unk"]

    def passage(self, text: str) -> Encoded:
        ids, offsets = lmkit.token_offsets(text, self._tokenizer)
        tokens = np.array(ids, np.int64)
        # A text that spells "[SEP]" or "[QUESTION]" must not get that special token.
        tokens[np.isin(tokens, self._specials)] = self._tokenizer.dictionary.specials.get("unk", 0)
        return Encoded(text, tokens, offsets, [0], [0, len(ids)])

    def table(self, rows: Sequence[Sequence[str]]) -> Encoded:
        """Tokenize each cell on its own, and return the cells concatenated row by row."""
        texts = [cell for row in rows for cell in row]
        cells = [self.passage(self._before_cell + text if text else "") for text in texts]
        starts = np.cumsum([0, *(len(text) + 1 for text in texts)])[:-1].tolist()
        offsets = [(cell.offsets - len(self._before_cell)).clip(0) + at for cell, at in zip(cells, starts, strict=True)]
        edges = np.cumsum([0, *(len(cell.ids) for cell in cells)]).tolist()
        return Encoded("\n".join(texts), np.concatenate([c.ids for c in cells]), np.concatenate(offsets), starts, edges)


def cell_table(encoded: Encoded, index: np.ndarray, ranks: np.ndarray, inverse_ranks: np.ndarray) -> np.ndarray:
    """Return an array [rows, columns, 2 + TYPES] with each cell's [first, end) tokens, followed by its type ids.

    `index` is [rows, columns, 2], each cell's row and column in the original table. The ranks are [rows, columns].
    """
    cells = np.zeros((*ranks.shape, 2 + TYPES), np.int64)
    cells[..., 0], cells[..., 1] = np.reshape([encoded.cell_edges[:-1], encoded.cell_edges[1:]], (2, *ranks.shape))
    types = cells[..., 2:]
    types[..., SEGMENT], types[..., COLUMN], types[..., ROW] = 1, index[..., 1] % WRAP + 1, index[..., 0] % WRAP
    types[..., RANK], types[..., INVERSE_RANK] = ranks.clip(0, MAX_RANK), inverse_ranks.clip(0, MAX_RANK)
    return cells


class Evidence(NamedTuple):
    """A tokenized table or passage from the data folder, with its cells and its entity mentions."""

    tokens: np.ndarray
    cells: np.ndarray  # as `cell_table` returns them; empty for a passage
    mentions: np.ndarray  # [mentions, 3]: an entity's id and [first, end) tokens; 0, 0 if its place is unknown


class EvidenceWriter:
    """Writes the tokenized tables and passages of one split into the data folder."""

    def __init__(self, out: lmkit.FolderWriter, split: str, stack: contextlib.ExitStack) -> None:
        self._tokens = stack.enter_context(out.split(f"{split}.evidence"))
        self._cells = stack.enter_context(out.split(f"{split}.cells", np.int32))
        self._mentions = stack.enter_context(out.split(f"{split}.mentions", np.int64))

    def add(self, ids: np.ndarray, cells: np.ndarray | None, mentions: Sequence[Sequence[int]] = ()) -> int:
        """Store a table, or with `cells=None` a passage, and return the number by which `EvidenceStore` finds it."""
        self._tokens.add(ids)
        self._cells.add([0] if cells is None else np.append(cells.shape[1], cells))
        self._mentions.add(np.array(mentions, np.int64))
        return self._tokens.count - 1


class EvidenceStore:
    """Reads the tables and passages of one split by their number."""

    def __init__(self, folder: lmkit.DataFolder, split: str, vocab_size: int) -> None:
        self._tokens = folder.open(f"{split}.evidence", vocab_size)
        self._cells, self._mentions = folder.open(f"{split}.cells"), folder.open(f"{split}.mentions")

    @property
    def sizes(self) -> np.ndarray:
        return self._tokens.sizes

    def __getitem__(self, number: int) -> Evidence:
        stored = self._cells[number]
        cells = stored[1:].reshape(-1, stored[0] or 1, 2 + TYPES)
        return Evidence(self._tokens[number], cells, self._mentions[number].reshape(-1, 3))


def flatten(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    ends = lengths.cumsum()
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1])
