"""Where the real tokens of a right-padded batch are, and the keys of their dropout."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lmkit.data.randomness import keys
from lmkit.kernels import DropoutState, on_host, to_device
from lmkit.modules.cache import KeyValueCache

_sample_keys: contextvars.ContextVar[tuple[np.ndarray, Iterator[int]]] = contextvars.ContextVar("sample_keys")


@contextlib.contextmanager
def keyed_dropout(seed: int, update: int, sample_ids: np.ndarray) -> Iterator[None]:
    """Within the block, a sample's dropout depends on these three alone, and not on its batch.

    Outside, or for a batch with other rows than samples, the keys come from torch's generator.
    """
    token = _sample_keys.set((keys(seed, update, sample_ids), itertools.count()))
    try:
        yield
    finally:
        _sample_keys.reset(token)


def _draw_sample_keys(rows: int) -> np.ndarray:
    samples, passes = _sample_keys.get((np.empty(0, np.uint64), itertools.count()))
    if not len(samples) or rows % len(samples):
        return keys(torch.randint(2**62, (rows,)).numpy())
    # Each forward pass gets new keys. A sample may have several rows, as with multiple choices.
    return keys(samples[:, None], next(passes), np.arange(rows // len(samples))).reshape(-1)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The packed order of a [batch, length] tensor: row after row, without the padding."""

    lengths: np.ndarray  # [batch]
    padded_length: int
    device: torch.device
    sample_keys: np.ndarray | None = None  # [batch]; None when not training
    restarts: np.ndarray | None = None  # [batch, length]: where a new sequence starts inside a row
    cache: KeyValueCache | None = None  # of the tokens before these
    global_counts: np.ndarray | None = None  # [batch]: so many first tokens see, and are seen by, all of their row

    @classmethod
    def of(
        cls,
        tokens: Tensor,
        lengths: Tensor | None,
        training: bool = False,
        restarts: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> "Layout":
        """Without `lengths`, every position is real. At a restart, attention and positions begin anew."""
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be [batch, length], not {list(tokens.shape)}")
        rows, longest = tokens.shape
        sizes = np.full(rows, longest) if lengths is None else on_host(lengths).numpy().astype(np.int64)
        if sizes.shape != (rows,) or not sizes.any() or sizes.min() < 0 or sizes.max() > longest:
            raise ValueError(f"the lengths {sizes.tolist()} do not fit tokens of shape {[rows, longest]}")
        starts = None if restarts is None else on_host(restarts).numpy().astype(bool)
        return cls(sizes, longest, tokens.device, _draw_sample_keys(rows) if training else None, starts, cache)

    def with_global_tokens(self, counts: Tensor) -> "Layout":
        limited = np.minimum(on_host(counts).numpy().astype(np.int64), self.lengths)
        return dataclasses.replace(self, global_counts=limited if limited.any() else None)

    @functools.cached_property
    def global_rows(self) -> Tensor:
        assert self.global_counts is not None
        return self._on_device(np.flatnonzero(self._positions < np.repeat(self.global_counts, self.lengths)))

    @functools.cached_property
    def _row_offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """[sequences + 1]: where each sequence's tokens start."""
        if self.restarts is None:
            return self._row_offsets
        return np.union1d(self._row_offsets, np.flatnonzero(self.restarts[self._real]))

    @property
    def first_rows(self) -> Tensor:
        """[batch]: the packed row of each sample's first token."""
        return self._on_device(self._row_offsets[:-1])

    @property
    def last_rows(self) -> Tensor:
        return self._on_device(self._row_offsets[1:] - 1)

    @functools.cached_property
    def longest(self) -> int:
        """One more than the highest position."""
        return int(self._positions.max()) + 1

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        earlier = 0 if self.cache is None else np.repeat(self.cache.lengths, self.lengths)
        return np.arange(self.offsets[-1]) - np.repeat(self.offsets[:-1], np.diff(self.offsets)) + earlier

    @functools.cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's place in its sequence."""
        return self._on_device(self._positions)

    @functools.cached_property
    def places_in_cache(self) -> tuple[Tensor, Tensor]:
        return self._on_device(np.repeat(np.arange(len(self.lengths)), self.lengths)), self.positions

    @property
    def _real(self) -> np.ndarray:
        return np.arange(self.padded_length) < self.lengths[:, None]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    @functools.cached_property
    def _places(self) -> Tensor | None:
        return None if self.lengths.min() == self.padded_length else self._on_device(np.flatnonzero(self._real))

    @functools.cached_property
    def _token_keys(self) -> np.ndarray:
        assert self.sample_keys is not None
        return keys(np.repeat(self.sample_keys, self.lengths), np.nonzero(self._real)[1]).astype(np.uint32)

    def rows_where(self, chosen: Tensor) -> Tensor:
        """The packed rows that are true in [batch, length], which is on the host."""
        return self._on_device(np.flatnonzero(chosen.numpy()[self._real]))

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, length, ...] to [tokens, ...]."""
        flat = padded.flatten(0, 1)
        return flat if self._places is None else flat.index_select(0, self._places)

    def unpack(self, packed: Tensor) -> Tensor:
        """[tokens, ...] to [batch, length, ...], with zeros for padding."""
        shape = (len(self.lengths), self.padded_length)
        if self._places is not None:
            packed = packed.new_zeros(shape[0] * shape[1], *packed.shape[1:]).index_copy(0, self._places, packed)
        return packed.unflatten(0, shape)

    def noise(self, p: float, site: int, rows: Tensor | None = None) -> DropoutState | None:
        """Dropout for all tokens, or for the packed `rows`. None if it is off."""
        if not p or self.sample_keys is None:
            return None
        on_cpu = rows is not None and rows.is_cpu  # an accelerator's dropout does not read the keys
        return DropoutState(
            p, self._token_keys[rows.numpy()] if rows is not None and on_cpu else self._token_keys, site
        )
