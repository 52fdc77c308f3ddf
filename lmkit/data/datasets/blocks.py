"""Cutting a corpus into blocks of tokens, each of which becomes a sample, with fairseq's four break modes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from lmkit.data.datasets._blocks import fill_blocks
from lmkit.data.randomness import keys
from lmkit.data.storage.index_cache import shared_index
from lmkit.data.storage.indexed import IndexedArrays

BreakMode = Literal["none", "complete", "complete_doc", "eos"]
ShortenMethod = Literal["none", "truncate", "random_crop"]


def block_bounds(sizes: np.ndarray, block_size: int, mode: BreakMode) -> np.ndarray:
    """Return each block's start and end in the concatenated lines, [blocks, 2], exactly as fairseq computes them.

    `sizes` are the lengths of the lines. Except in the mode "none", a line that is too long is one oversized block.
    """
    if mode in ("complete", "complete_doc"):
        return fill_blocks(np.require(sizes, np.int32, ["C", "A"]), block_size, mode == "complete_doc")
    if mode == "eos":
        ends = np.cumsum(sizes, dtype=np.int64)
        return np.stack([ends - sizes, ends], axis=1)[sizes > 0]
    total = int(sizes.sum(dtype=np.int64))
    return _even_bounds(np.arange(_divide_up(total, block_size)), block_size, total)


def _divide_up(number: Any, divisor: int) -> Any:
    return (number + divisor - 1) // divisor


def _even_bounds(indices: np.ndarray, block_size: int, total: int) -> np.ndarray:
    """Return the start and end of the blocks at `indices`, if `total` tokens are cut every `block_size` tokens."""
    return np.stack([indices * block_size, np.minimum((indices + 1) * block_size, total)], axis=1)


def split_long_blocks(bounds: np.ndarray, block_size: int) -> np.ndarray:
    """Split each oversized block of `bounds` [blocks, 2] into the fewest parts that fit, of nearly equal length."""
    lengths = bounds[:, 1] - bounds[:, 0]
    parts = _divide_up(lengths, block_size)
    block = np.repeat(np.arange(len(bounds)), parts)
    part = np.arange(len(block)) - (np.cumsum(parts) - parts)[block]
    edges = np.stack([part, part + 1], axis=1) * lengths[block, None] // parts[block, None]
    return bounds[block, :1] + edges


class TokenBlocks:
    """A corpus, cut into blocks of at most `block_size` tokens. A block is read from disk when it is asked for.

    Positions count tokens in the stream, which is all lines of all files concatenated, after any shortening.

    Args:
        files: The token ids, with one array for each line.
        block_size: The most tokens of a block.
        mode: Where blocks end. "none" cuts anywhere, "complete" fills a block with whole lines, "complete_doc" does so
            within one document, and "eos" makes each line a block.
        shorten: What happens to a line that is longer than a block. "none" splits it and loses nothing, "truncate"
            keeps its start, and "random_crop" keeps a random part, which is new in each epoch.

    Attributes:
        total: The number of tokens in the stream.
        long_lines: The number of lines that are longer than a block. It is 0 if `mode` and `shorten` are "none".
        long_tokens: The number of tokens in those lines.
        cut_tokens: The number of tokens that shortening leaves out.
    """

    def __init__(
        self, files: Sequence[IndexedArrays], block_size: int, mode: BreakMode = "none", shorten: ShortenMethod = "none"
    ) -> None:
        self.files, self.block_size, self.shorten = files, block_size, shorten
        self._file_ends = np.cumsum([file.total for file in files])
        self.total = int(self._file_ends[-1])
        self.long_lines = self.long_tokens = self.cut_tokens = 0
        self._bounds: np.ndarray | None = None  # stays None for blocks of equal size, which need no index
        self._lines: tuple[np.ndarray, np.ndarray] | None = None
        self._mode, self._longest = mode, 0
        if mode == "none" and shorten == "none":
            return
        self.long_lines, self.long_tokens = self._shared("long lines", self._count_long_lines).tolist()
        if shorten != "none" and self.long_lines:
            # Where each line starts in the files, and where it starts after shortening.
            self._lines = (self._stored_edges(), self._shared("kept edges", lambda: _edges(self._kept_sizes())))
            self.cut_tokens = self.long_tokens - self.long_lines * block_size
            self.total -= self.cut_tokens
        if mode != "none":
            bounds = self._bounds = self._shared("bounds", self._find_bounds)
            (self._longest,) = self._shared("longest", lambda: np.diff(bounds).max(0, initial=0)).tolist()

    def _shared(self, what: str, build: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array that `build` computes, such as block bounds. For a large corpus it is cached as `what`."""
        return shared_index(self.files, (what, self.block_size, self._mode, self.shorten == "none"), build)

    def _stored_sizes(self) -> np.ndarray:
        return np.concatenate([file.sizes for file in self.files]).astype(np.int32, copy=False)

    def _kept_sizes(self) -> np.ndarray:
        return self._stored_sizes() if self.shorten == "none" else np.minimum(self._stored_sizes(), self.block_size)

    def _stored_edges(self) -> np.ndarray:
        return self._shared("stored edges", lambda: _edges(self._stored_sizes()))

    def _count_long_lines(self) -> np.ndarray:
        long = np.concatenate([file.sizes[file.sizes > self.block_size] for file in self.files])
        return np.array([len(long), long.sum(dtype=np.int64)])

    def _find_bounds(self) -> np.ndarray:
        if self._mode == "complete_doc" and not self.files[0].has_end_tokens:
            bounds = fill_blocks(self._kept_sizes(), self.block_size, False, self._first_lines())
        else:
            bounds = block_bounds(self._kept_sizes(), self.block_size, self._mode)
        return split_long_blocks(bounds, self.block_size) if self.long_lines and self.shorten == "none" else bounds

    def __len__(self) -> int:
        return int(_divide_up(self.total, self.block_size)) if self._bounds is None else len(self._bounds)

    def bounds(self, indices: np.ndarray) -> np.ndarray:
        """Return each block's start and exclusive end, as token positions in the concatenated corpus: [blocks, 2].

        Args:
            indices: The blocks' indices, [blocks].
        """
        return _even_bounds(indices, self.block_size, self.total) if self._bounds is None else self._bounds[indices]

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of tokens of each of these blocks, [blocks].

        Args:
            indices: The blocks' indices, [blocks].
        """
        return np.diff(self.bounds(indices))[:, 0]

    def max_size(self) -> int:
        """Return the number of tokens of the longest block."""
        if self._bounds is None:
            return min(self.block_size, self.total)
        return self._longest

    def get(self, index: int, seed: int = 0, epoch: int = 0) -> np.ndarray:
        """Return the token ids of one block, as a new int64 array [length].

        Args:
            index: The block's index.
            seed: With `epoch`, decides which part of a long line "random_crop" keeps.
            epoch: The training epoch.
        """
        start, end = self.bounds(np.array([index]))[0].tolist()
        return self.read(start, end, seed, epoch)

    def read(self, start: int, end: int, seed: int = 0, epoch: int = 0) -> np.ndarray:
        """Return the token ids from `start` to `end` of the concatenated corpus, as a new int64 array [end - start].

        Args:
            start: The position of the first token.
            end: The position after the last token.
            seed: With `epoch`, decides which part of a long line "random_crop" keeps.
            epoch: The training epoch.
        """
        if self._lines is None:
            return self._read_stored(start, end)
        stored, kept = self._lines
        parts = []
        for line in range(kept.searchsorted(start, "right") - 1, kept.searchsorted(end)):
            excess = int(stored[line + 1] - stored[line] - (kept[line + 1] - kept[line]))
            crop = int(keys(seed, epoch, line)[0]) % (excess + 1) if excess and self.shorten == "random_crop" else 0
            shift = stored[line] + crop - kept[line]
            parts.append(self._read_stored(max(start, kept[line]) + shift, min(end, kept[line + 1]) + shift))
        return np.concatenate(parts)

    def starts_of(self, unit: str) -> np.ndarray:
        """Return the token position in the concatenated corpus at which each line or document starts, in rising order.

        Args:
            unit: "lines" or "documents".
        """

        def find() -> np.ndarray:
            lines = self._lines[1] if self._lines else _edges(self._stored_sizes())
            starts = lines[:-1] if unit == "lines" else lines[self._first_lines()]
            return starts[np.diff(starts, prepend=-1) > 0]

        return self._shared(f"starts of {unit}", find)

    def _first_lines(self) -> np.ndarray:
        """Return the index of each document's first line, counted across all files."""
        before = np.cumsum([0, *map(len, self.files)])
        return np.concatenate([file.documents()[:, 0] + n for file, n in zip(self.files, before, strict=False)])

    def follows_cut_line(self, place: int) -> bool:
        """Return True if long lines of the corpus were truncated or cropped, and a line starts at the token `place`.

        The line before it may then have lost its end-of-sentence token, which a causal model needs as an input.

        Args:
            place: A position in the stream.
        """
        return self._lines is not None and self._lines[1][self._lines[1].searchsorted(place)] == place

    def _read_stored(self, start: int, end: int) -> np.ndarray:
        if len(self.files) == 1:
            return self.files[0].read(start, end)
        parts = []
        for file, file_end in zip(self.files, self._file_ends.tolist(), strict=True):
            file_start = file_end - file.total
            if start < file_end and end > file_start:
                parts.append(file.read(max(start - file_start, 0), end - file_start))
        return np.concatenate(parts)


def _edges(sizes: np.ndarray) -> np.ndarray:
    """Return the position at which each line starts, followed by the end of the last line: [lines + 1]."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
