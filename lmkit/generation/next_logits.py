"""Running a causal model for one step of generation."""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.datasets.base import pad_rows
from lmkit.distributed.device import Device
from lmkit.modules import KeyValueCache


@dataclasses.dataclass
class NextLogits:
    """Computes the next token's logits for texts that grow by one token between calls.

    Attributes:
        capacity: The most tokens that a text will have.
        uses_cache: Whether to use a key-value cache. Without one, each call is a full pass over the texts.
        cache: The cache, after the first call. Set it to None if the texts have changed in any other way.
    """

    model: nn.Module
    device: Device
    capacity: int
    uses_cache: bool
    cache: KeyValueCache | None = None

    def __call__(self, texts: list[list[int]]) -> Tensor:
        """Return the [texts, vocabulary] logits of the next tokens, in float32."""
        new = texts if self.cache is None else [text[-1:] for text in texts]
        # Outside inference mode, the copies remember their originals, so reading the lengths costs no wait.
        tokens, lengths = self.device.put([pad_rows(new, 0), np.array([len(text) for text in new])])
        with torch.inference_mode(), self.device.precision():
            if not self.uses_cache:
                output, _ = self.model(src_tokens=tokens, src_lengths=lengths)
                return output[torch.arange(len(texts), device=lengths.device), lengths - 1].float()
            self.cache = self.cache or KeyValueCache(len(texts), self.capacity)
            return self.model.next_logits(tokens, lengths, self.cache).float()  # type: ignore[operator]
