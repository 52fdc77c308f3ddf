"""Running a model on rows of token ids, in batches of bounded size, for the log-probabilities of some targets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.datasets.base import pad_rows
from lmkit.distributed.device import Device
from lmkit.inference.scoring_prefixes import PrefixTree
from lmkit.models.encoder_decoder.model import EncoderDecoder
from lmkit.models.language_model import LanguageModel

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384  # in a batch, by default
_CPU_LOGITS, _ACCELERATOR_LOGITS = 1 << 24, 1 << 27  # the most logits that exist at once
_MOST_PADDING = 4  # some attention kernels pad, so a padded batch may be only this many times the limit on tokens


class Row(NamedTuple):
    """One input of the model, whose outputs from the position `start` on are to predict `targets`."""

    tokens: Sequence[int]
    start: int
    targets: Sequence[int]
    text: int  # the number of the text that the targets belong to
    source: Sequence[int] = ()  # the encoder's input, if the model has one


class RowScorer:
    """Computes the log-probabilities of the targets of rows.

    Args:
        model: A model that predicts tokens.
        device: The model's device and precision.
        vocabulary: The number of tokens that it predicts from.
        pad: The id of the padding token.
        batch_size: The most rows in a batch, or None for no such limit.
        max_tokens: The most tokens in a batch, or None for the device's default. A longer row is a batch by itself.

    Attributes:
        shares_prefixes: Whether a prefix that neighbouring rows of a batch share is computed once.
    """

    def __init__(
        self,
        model: nn.Module,
        device: Device,
        vocabulary: int,
        pad: int,
        batch_size: int | None,
        max_tokens: int | None,
    ) -> None:
        self._model, self._device, self._pad, self._batch_size = model, device, pad, batch_size
        is_cpu = device.place.type == "cpu"
        self._chunk = max((_CPU_LOGITS if is_cpu else _ACCELERATOR_LOGITS) // vocabulary, 1)
        # With any other `forward`, only that method knows how the logits come about, and it makes them all.
        self._has_own_head = type(model).forward in (LanguageModel.forward, EncoderDecoder.forward)
        tokens = _CPU_TOKENS if is_cpu else _ACCELERATOR_TOKENS
        self._max_tokens = max_tokens or (tokens if self._has_own_head else min(tokens, self._chunk))
        # A plugin's layer may mix the tokens of a sample, which the tree does not keep together.
        packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
        is_causal = isinstance(model, LanguageModel) and model.stack.spec.causal
        self.shares_prefixes = is_causal and self._has_own_head and packages <= {"lmkit", "torch"}

    def batches(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Cut the rows into batches, in their order."""
        batch: list[Row] = []
        tokens = longest = 0
        for row in rows:
            size = len(row.tokens) + len(row.source)
            tokens, longest = tokens + size, max(longest, size)
            padded = longest * (len(batch) + 1)
            cost = max(tokens, padded // _MOST_PADDING) if self._has_own_head else padded
            if batch and (cost > self._max_tokens or len(batch) == self._batch_size):
                yield batch
                batch, tokens, longest = [], size, size
            batch.append(row)
        if batch:
            yield batch

    @torch.no_grad()
    def score(self, batch: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Return each target's log-probability, and whether it is the likeliest token: two of [targets], in order."""
        targets = np.concatenate([row.targets for row in batch])
        with self._device.precision():
            outputs, places = self._shared_outputs(batch) if self.shares_prefixes else self._padded_outputs(batch)
            log_probs = outputs.new_empty(len(targets), dtype=torch.float32)
            is_likeliest = outputs.new_empty(len(targets), dtype=torch.bool)
            for first in range(0, len(outputs), self._chunk):
                chunk = outputs[first : first + self._chunk]
                logits = self._model.head(chunk) if self._has_own_head else chunk  # type: ignore[operator]
                inside = np.flatnonzero((first <= places) & (places < first + len(chunk)))
                numbers, rows, wanted = self._device.put([inside, places[inside] - first, targets[inside]])
                log_probs[numbers] = logits.log_softmax(1, torch.float32)[rows, wanted]
                is_likeliest[numbers] = logits.argmax(1)[rows] == wanted
        return log_probs, is_likeliest

    def _shared_outputs(self, batch: Sequence[Row]) -> tuple[Tensor, np.ndarray]:
        """Return the features that predict a target, each once, and for each target the index of its features."""
        tree = PrefixTree([row.tokens for row in batch], self._device.place)
        nodes = [own[row.start : row.start + len(row.targets)] for row, own in zip(batch, tree.nodes, strict=True)]
        distinct, places = np.unique(np.concatenate(nodes), return_inverse=True)
        return tree.features(self._model.stack, self._device.put(distinct)), places  # type: ignore[arg-type]

    def _padded_outputs(self, batch: Sequence[Row]) -> tuple[Tensor, np.ndarray]:
        """Return each target's features, or its logits if the model is a plugin's own, and the targets' numbers."""
        model = self._model
        rows = np.repeat(np.arange(len(batch)), [len(row.targets) for row in batch])
        columns = np.concatenate([row.start + np.arange(len(row.targets)) for row in batch])
        tokens, lengths = self._padded([row.tokens for row in batch])
        if isinstance(model, LanguageModel) and self._has_own_head:
            layout = model.layout_of(tokens, lengths, None, {})
            features = model.stack(tokens, layout, self._device.put(layout.sample_offsets[rows] + columns))
            return features, np.arange(len(rows))
        inputs: dict[str, Tensor | bool] = {"src_tokens": tokens, "src_lengths": lengths}
        if batch[0].source:
            inputs["src_tokens"], inputs["src_lengths"] = self._padded([row.source for row in batch])
            inputs |= {"prev_output_tokens": tokens, "prev_output_lengths": lengths}
        if self._has_own_head:
            inputs["features_only"] = True
        return model(**inputs)[0][self._device.put(rows), self._device.put(columns)], np.arange(len(rows))

    def _padded(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return the sequences as a right-padded matrix on the device, and their lengths."""
        return list(self._device.put([pad_rows(sequences, self._pad), np.array([len(each) for each in sequences])]))
