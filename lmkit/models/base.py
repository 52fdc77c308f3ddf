"""The model contract, and the base of the built-in language models."""

from typing import Any, Self

from torch import Tensor, nn

from lmkit.data.dataset import IGNORE
from lmkit.modules import Layout, Stack, VocabularyHead


class Model(nn.Module):
    """A model is any `nn.Module` that takes a batch's `net_input` and returns `(output, extra)`.

    It is built as `cls.build(cfg, task)` if it has that method, and as `cls(cfg, task)` if not.
    """

    objective: str | None = None  # "masked" or "causal" if it suits only such tasks
    max_positions: int | None = None  # the longest input, if there is a limit

    @classmethod
    def build(cls, cfg: Any, task: Any) -> Self:
        return cls(cfg, task)


class LanguageModel(Model):
    """The shared stack under a vocabulary head."""

    def __init__(self, stack: Stack, head: VocabularyHead) -> None:
        super().__init__()
        self.stack, self.head = stack, head
        self.max_positions = stack.spec.max_positions
        self.objective = "causal" if stack.spec.causal else "masked"

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        features_only: bool = False,
        return_all_hiddens: bool = False,
        **inputs: Tensor,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Logits [batch, length, vocabulary], or features [batch, length, width]; zeros at padding."""
        layout = Layout.of(src_tokens, src_lengths, self.training)
        states: list[Tensor] | None = [] if return_all_hiddens else None
        features = self.stack(src_tokens, layout, states=states, **inputs)
        extra = {} if states is None else {"inner_states": [layout.unpack(state) for state in states]}
        return layout.unpack(features if features_only else self.head(features)), extra

    def target_loss(
        self, target: Tensor, src_tokens: Tensor, src_lengths: Tensor | None = None, **inputs: Tensor
    ) -> Tensor:
        """The summed cross-entropy where `target` is not IGNORE. Other positions get no logits."""
        layout = Layout.of(src_tokens, src_lengths, self.training)
        target = layout.pack(target)
        rows: Tensor | None = (target != IGNORE).nonzero().squeeze(1)
        if rows is not None and len(rows) == len(target):
            rows = None
        features = self.stack(src_tokens, layout, rows, **inputs)
        return self.head.loss(features, target if rows is None else target[rows])
