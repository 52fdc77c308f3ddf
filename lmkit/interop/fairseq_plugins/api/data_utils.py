"""`fairseq.data.data_utils`: padding, batching, seeding and opening binarized files."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.data.loading import batching
from lmkit.data.storage.indexed import IndexedArrays, paths_of
from lmkit.interop.fairseq_plugins.api.datasets import IndexedDataset

_GENERATOR = threading.RLock()  # guards NumPy's global generator, since a background thread makes the batches


def collate_tokens(
    values: Sequence[Tensor],
    pad_idx: int,
    eos_idx: int | None = None,
    left_pad: bool = False,
    move_eos_to_beginning: bool = False,
    pad_to_length: int | None = None,
    pad_to_multiple: int = 1,
    pad_to_bsz: int | None = None,
) -> Tensor:
    """Pad 1-D tensors of token ids to one length, and return them as [batch, length]."""
    longest = max(*map(len, values), pad_to_length or 0)
    longest = math.ceil(longest / pad_to_multiple) * pad_to_multiple
    padded = values[0].new_full((max(len(values), pad_to_bsz or 0), longest), pad_idx)
    for row, tokens in zip(padded, values, strict=False):
        if move_eos_to_beginning:
            tokens = torch.cat([tokens[-1:] if eos_idx is None else tokens.new_tensor([eos_idx]), tokens[:-1]])
        row.narrow(0, longest - len(tokens) if left_pad else 0, len(tokens)).copy_(tokens)
    return padded


def load_indexed_dataset(
    path: str, dictionary: Any = None, dataset_impl: Any = None, combine: bool = False, default: str = "cached"
) -> IndexedDataset | None:
    """Open `path.bin` and `path.idx`, or return None if they are absent. `combine` adds `path1`, `path2`, ..."""
    prefixes = (Path(f"{path}{number or ''}") for number in (itertools.count() if combine else [0]))
    found = itertools.takewhile(lambda prefix: paths_of(prefix)[1].exists(), prefixes)
    files = [IndexedArrays(prefix) for prefix in found]
    return IndexedDataset(files) if files else None


@contextlib.contextmanager
def numpy_seed(seed: int | None, *addl_seeds: int) -> Iterator[None]:
    """Seed NumPy's global generator inside the `with` block. It draws the same numbers as under fairseq."""
    if seed is None:
        yield
        return
    with _GENERATOR:
        before = np.random.get_state()
        np.random.seed(int(hash((seed, *addl_seeds)) % 1e6) if addl_seeds else seed)
        try:
            yield
        finally:
            np.random.set_state(before)


def batch_by_size(
    indices: Any,
    num_tokens_fn: Callable[[int], int],
    num_tokens_vec: Any = None,
    max_tokens: int | None = None,
    max_sentences: int | None = None,
    required_batch_size_multiple: int = 1,
) -> list[np.ndarray]:
    """Cut `indices`, in their order, into batches of at most `max_tokens` tokens and `max_sentences` samples."""
    indices = np.asarray(indices, np.int64)
    sizes = [num_tokens_fn(index) for index in indices.tolist()] if num_tokens_vec is None else num_tokens_vec
    limits = batching.Limits(max_tokens, max_sentences, required_batch_size_multiple)
    return batching.batch_by_size(indices, np.asarray(sizes), limits)


def lengths_to_padding_mask(lens: Tensor) -> Tensor:
    """Return a [batch, longest] mask that is True at padding, for lengths of shape [batch]."""
    return torch.arange(int(lens.max()), device=lens.device) >= lens[:, None]
