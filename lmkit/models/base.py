"""The model contract, and the base of the built-in language models."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmkit.data.datasets.base import IGNORE
from lmkit.kernels import dropout_add, on_host, to_device
from lmkit.models.heads import Heads, copy_global_projections
from lmkit.modules import KeyValueCache, Layout, Pooler, Stack, VocabularyHead


class ModelHooks:
    """The optional attributes and methods of a model, with their defaults. A plain `nn.Module` may define them too."""

    objective: str | None = None  # "masked" or "causal" if the model suits only such tasks
    max_positions: int | None = None  # the length of the longest input, if there is a limit

    def begin_update(self, updates: int) -> None:
        """Called before each update, with the number of updates so far."""

    def adapt_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Edit a pretrained state dict in place, before fine-tuning loads it.

        Add an entry to give a new weight its initial value. Remove one to initialize that weight at random.
        """

    def fit_weight(self, name: str, saved: Tensor) -> Tensor | None:
        """Resize a pretrained weight whose shape differs from this model's. Return None to initialize it at random."""
        return saved

    def shard_units(self) -> Iterable[nn.Module] | None:
        """Return the layers that FSDP2 gathers one at a time. None stands for the blocks of lmkit's stacks."""
        return None


class Model(ModelHooks, nn.Module):
    """The base class of models. `forward` takes a batch's `net_input` as keywords, and returns `(output, extra)`.

    `extra` is a dict of further results. Any other `nn.Module` that is built from `(cfg, task)` works as well.
    """

    @classmethod
    def build(cls, cfg: Any, task: Any) -> Self:
        """Return a new model. lmkit calls this, and the default calls `cls(cfg, task)`."""
        return cls(cfg, task)

    def target_loss(self, target: Tensor, src_tokens: Tensor, **inputs: Any) -> Tensor:
        """Optional: return the summed cross-entropy of `target`, [batch, length], without making all the logits.

        `lmkit.token_loss` uses it if the class that defines `forward`, or a subclass of that one, defines it.
        """
        raise NotImplementedError

    def next_logits(self, src_tokens: Tensor, src_lengths: Tensor | None, cache: KeyValueCache) -> Tensor:
        """Optional: return the [batch, vocabulary] logits after the tokens, which continue those in the cache.

        Generation uses it under the same rule as `target_loss`, and otherwise makes a full pass for each token.
        """
        raise NotImplementedError


def hooks_of(model: nn.Module) -> ModelHooks:
    """Return the hooks that a model defines, and the defaults of `ModelHooks` for the others."""
    if isinstance(model, ModelHooks):
        return model
    hooks = ModelHooks()
    for name in vars(ModelHooks):
        if not name.startswith("_") and hasattr(model, name):
            setattr(hooks, name, getattr(model, name))
    return hooks


def defines_shortcut(model: nn.Module, method: str) -> bool:
    """Return whether the model has a faster method that stands for its `forward`.

    An inherited one does not count if a subclass has changed `forward`, since it would bypass that change.
    """
    for ancestor in type(model).__mro__:
        if method in vars(ancestor) or "forward" in vars(ancestor):
            return method in vars(ancestor) and ancestor is not Model
    return False


class LanguageModel(Model):
    """The shared stack under a vocabulary head, classifiers, or both."""

    def __init__(self, stack: Stack, head: VocabularyHead | None) -> None:
        super().__init__()
        self.stack, self.head = stack, head
        self.max_positions = stack.spec.max_positions
        self.objective = "causal" if stack.spec.causal else "masked"
        self.add_classifiers(Heads(), "first")

    def add_classifiers(
        self, heads: Heads, pooling: str, pooler: Pooler | None = None, dropout: float = 0.0, pools_tokens: bool = False
    ) -> None:
        """`pooling` is first, last or mean. With `pools_tokens`, the pooler also precedes the tokens' classifier."""
        width = self.stack.spec.output_width or self.stack.spec.width
        self.pooler = pooler
        self.classifier = nn.Linear(width, heads.classes, bias=pooler is not None) if heads.classes else None
        self.token_classifier = nn.Linear(width, heads.token_classes) if heads.token_classes else None
        self.pair_classifier = nn.Linear(width, 2) if heads.pair else None
        self._pooling, self._dropout, self._pools_tokens = pooling, dropout, pools_tokens

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        features_only: bool = False,
        return_all_hiddens: bool = False,
        src_restarts: Tensor | None = None,
        **inputs: Tensor,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Logits, [batch, classes] or [batch, length, classes or vocabulary], or features; zeros at padding."""
        layout = self.layout_of(src_tokens, src_lengths, src_restarts, inputs)
        states: list[Tensor] | None = [] if return_all_hiddens else None
        if self.classifier is not None and not features_only and states is None:
            return self.classifier(self._dropped(self._pooled(src_tokens, layout, **inputs), layout, pooled=True)), {}
        features = self.stack(src_tokens, layout, states=states, **inputs)
        extra: dict[str, Any] = {} if states is None else {"inner_states": [layout.unpack(state) for state in states]}
        if self.pair_classifier is not None and self.pooler is not None:
            extra["pair_logits"] = self.pair_classifier(self.pooler(features[layout.first_rows]))
        if self.token_classifier is not None and not features_only:
            features = self.pooler(features) if self.pooler is not None and self._pools_tokens else features
            features = self.token_classifier(self._dropped(features, layout, pooled=False))
        elif self.head is not None and not features_only:
            features = self.head(features)
        return layout.unpack(features), extra

    def target_loss(
        self, target: Tensor, src_tokens: Tensor, src_lengths: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The summed cross-entropy where `target` is not IGNORE. Other positions get no logits."""
        return self.target_loss_and_pair_logits(target, src_tokens, src_lengths, **inputs)[0]

    def target_loss_and_pair_logits(
        self,
        target: Tensor,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        src_restarts: Tensor | None = None,
        **inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        if self.head is None:
            raise TypeError("this model has no vocabulary head, because its task asks for none")
        layout = self.layout_of(src_tokens, src_lengths, src_restarts, inputs)
        rows, target = layout.rows_where(on_host(target) != IGNORE), layout.pack(target)
        if self.pair_classifier is None or self.pooler is None:
            features = self.stack(src_tokens, layout, None if len(rows) == len(target) else rows, **inputs)
            return self.head.loss(features, target[rows]), None
        features = self.stack(src_tokens, layout, torch.cat([rows, layout.first_rows]), **inputs)
        loss = self.head.loss(features[: len(rows)], target[rows])
        return loss, self.pair_classifier(self.pooler(features[len(rows) :]))

    def layout_of(
        self, tokens: Tensor, lengths: Tensor | None, restarts: Tensor | None, inputs: dict[str, Tensor]
    ) -> Layout:
        """Takes `src_global`, the number of each row's first tokens that are global, out of `inputs`."""
        layout = Layout.of(tokens, lengths, self.training, restarts)
        counts = inputs.pop("src_global") if "src_global" in inputs else self.global_tokens(tokens)
        return layout if counts is None else layout.with_global_tokens(counts)

    def global_tokens(self, tokens: Tensor) -> Tensor | None:
        """The default of `src_global`."""
        return None

    def next_logits(self, src_tokens: Tensor, src_lengths: Tensor | None, cache: KeyValueCache) -> Tensor:
        """[batch, vocabulary] after each row's tokens, which continue those in the cache."""
        assert self.head is not None
        layout = Layout.of(src_tokens, src_lengths, cache=cache)
        return self.head(self.stack(src_tokens, layout, layout.last_rows if src_tokens.size(1) > 1 else None))

    def adapt_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Before fine-tuning: add, in place, the start of weights that are new, or remove some to draw them anew."""
        copy_global_projections(weights, self.state_dict())

    def fit_weight(self, name: str, saved: Tensor) -> Tensor | None:
        """A pretrained weight in the shape that it has here, or None to start it anew."""
        own = self.get_parameter(name)
        if name.endswith("embeddings.positions.weight"):
            # Repeating the table keeps its local order, which random rows would not have (Beltagy et al., 2020).
            offset = self.stack.spec.position_offset
            return torch.cat([saved[:offset], saved[offset:][torch.arange(len(own) - offset) % (len(saved) - offset)]])
        return None if "classifier." in name else saved

    def _pooled(self, tokens: Tensor, layout: Layout, **inputs: Tensor) -> Tensor:
        if self._pooling == "mean":
            sums = layout.unpack(self.stack(tokens, layout, **inputs)).sum(1)
            features = sums / to_device(layout.lengths, sums.device)[:, None]
        else:
            rows = layout.first_rows if self._pooling == "first" else layout.last_rows
            features = self.stack(tokens, layout, rows, **inputs)
        return features if self.pooler is None else self.pooler(features)

    def _dropped(self, features: Tensor, layout: Layout, pooled: bool) -> Tensor:
        site = 1 + 4 * self.stack.spec.layers  # the one after the last block's
        return dropout_add(features, None, layout.noise(self._dropout, site, layout.first_rows if pooled else None))
