"""From features to the vocabulary, or to classes."""

import torch
from torch import Tensor, nn

from lmkit.kernels import Activation, Linear, activate, linear, vocabulary_loss
from lmkit.modules.flops import count_flops
from lmkit.modules.spec import StackSpec


class VocabularyHead(nn.Module):
    """From features to logits, or straight to their loss."""

    def __init__(
        self,
        spec: StackSpec,
        tied_to: nn.Embedding | None,
        transform: bool,
        bias: bool,
        activation: Activation | None = None,
    ) -> None:
        """`transform` adds BERT's dense layer, activation and norm before the projection."""
        super().__init__()
        self.activation = activation or spec.activation
        self.dense = Linear(spec.width, spec.width, spec.bias) if transform else None
        self.norm = spec.make_norm() if transform else nn.Identity()
        if tied_to is None:
            self.weight = nn.Parameter(torch.empty(spec.vocab_size, spec.output_width or spec.width).normal_(std=0.02))
        else:
            self.weight = tied_to.weight  # type: ignore[assignment]
        self.bias = nn.Parameter(torch.zeros(spec.vocab_size)) if bias else None

    def _transformed(self, features: Tensor) -> Tensor:
        weights = self.weight.numel() + (0 if self.dense is None else self.dense.weight.numel())
        count_flops(lambda: 2.0 * weights * features.shape[:-1].numel())
        return features if self.dense is None else self.norm(activate(self.dense(features), self.activation))

    def forward(self, features: Tensor) -> Tensor:
        """Logits, [rows, vocabulary]."""
        return linear(self._transformed(features), self.weight, self.bias)

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of one target a row, without the memory of the logits."""
        return vocabulary_loss(self._transformed(features), self.weight, self.bias, targets)


class Pooler(nn.Module):
    """The dense layer before a classifier."""

    def __init__(self, spec: StackSpec, activation: Activation, norm: bool = False) -> None:
        super().__init__()
        self.activation = activation
        self.dense = Linear(spec.width, spec.width, spec.bias)
        self.norm = spec.make_norm() if norm else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(activate(self.dense(features), self.activation))
