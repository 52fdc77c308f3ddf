"""The layers on top of a stack: the vocabulary head, and the pooler before a classifier."""

import torch
from torch import Tensor, nn

from lmkit.kernels import Activation, Linear, activate, linear, vocabulary_loss
from lmkit.modules.flops import count_flops
from lmkit.modules.lora import stored_weight
from lmkit.modules.spec import StackSpec


class VocabularyHead(nn.Module):
    """The output layer of a language model, which turns features into logits over the vocabulary.

    Args:
        spec: The sizes and options of the stack.
        tied_to: The embedding whose weight the projection shares, or None for a weight of its own.
        transform: Whether BERT's dense layer, activation and norm come before the projection.
        bias: Whether the projection has a bias.
        activation: The activation after the dense layer. By default it is the stack's.
    """

    def __init__(
        self,
        spec: StackSpec,
        tied_to: nn.Embedding | None,
        transform: bool,
        bias: bool,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        self.activation = activation or spec.activation
        self._scale = spec.logit_scale
        self.trained_rows: slice | None = None  # under LoRA, the rows of new tokens
        self.dense = Linear(spec.width, spec.width, spec.bias) if transform else None
        self.norm = spec.make_norm() if transform else nn.Identity()
        if tied_to is None:
            self.weight = nn.Parameter(torch.empty(spec.vocab_size, spec.output_width or spec.width).normal_(std=0.02))
        else:
            self.weight = tied_to.weight  # type: ignore[assignment]
        self.bias = nn.Parameter(torch.zeros(spec.vocab_size)) if bias else None

    def _transformed(self, features: Tensor) -> Tensor:
        weights = stored_weight(self).numel() + (0 if self.dense is None else stored_weight(self.dense).numel())
        count_flops(lambda: 2.0 * weights * features.shape[:-1].numel())
        if self.dense is not None:
            features = self.norm(activate(self.dense(features), self.activation))
        return features if self._scale == 1 else features * self._scale

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits, [..., vocabulary], of features of shape [..., width]."""
        return linear(self._transformed(features), self.weight, self.bias)

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of `targets`, [rows], given [rows, width] features. It stores no logits."""
        return vocabulary_loss(self._transformed(features), self.weight, self.bias, targets, self.trained_rows)

    def loss_and_margin(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return `loss`, and the sum over the rows of the target's logit minus the mean logit. It stores no logits.

        Label smoothing adds a multiple of the second number to the first.
        """
        hidden = self._transformed(features)
        weight = self.weight.float()
        margin = (hidden.float() * nn.functional.embedding(targets, weight)).sum()
        margin = margin - (hidden.float().sum(0) * weight.mean(0)).sum()
        if self.bias is not None:
            bias = self.bias.float()
            margin = margin + (nn.functional.embedding(targets, bias[:, None]) - bias.mean()).sum()
        return vocabulary_loss(hidden, self.weight, self.bias, targets, self.trained_rows), margin


class Pooler(nn.Module):
    """The dense layer before a classifier."""

    def __init__(self, spec: StackSpec, activation: Activation, norm: bool = False) -> None:
        super().__init__()
        self.activation = activation
        self.dense = Linear(spec.width, spec.width, spec.bias)
        self.norm = spec.make_norm() if norm else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(activate(self.dense(features), self.activation))
