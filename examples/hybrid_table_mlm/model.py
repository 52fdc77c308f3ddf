"""The encoder with TAPAS's type embeddings, and the heads that point from a `[QUESTION]` to its answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import lmkit

from .evidence import COLUMN, ROW, SEGMENT, TYPES

TYPE_SIZES = (3, 256, 256, 2, 256, 256, 10)


@dataclass
class TableEncoderConfig(lmkit.EncoderConfig):
    type_vocab_sizes: list[int] = lmkit.option(list(TYPE_SIZES), "the rows of the seven type embeddings", min=1)
    reset_positions: bool = lmkit.option(False, "count positions from the start of each cell")
    new_span_head: bool = lmkit.option(False, "draw a pretrained span head anew, as the authors do", tunable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        least = (2, 129, 128, 1, 129, 129, 1)
        if len(self.type_vocab_sizes) != TYPES or min(map(int.__sub__, self.type_vocab_sizes, least)) < 0:
            raise lmkit.UserError(f"--type-vocab-sizes takes seven sizes of at least {','.join(map(str, least))}.")


class TableEmbeddings(lmkit.Embeddings):
    def __init__(self, spec: lmkit.StackSpec, cfg: TableEncoderConfig) -> None:
        super().__init__(spec)
        self.types = nn.ModuleList(nn.Embedding(size, spec.width) for size in cfg.type_vocab_sizes)
        self.resets = cfg.reset_positions
        if self.resets and spec.positions != "learned":
            raise lmkit.UserError("--reset-positions needs a model with learned positions. Drop it.")

    def embed(
        self, tokens: Tensor, layout: lmkit.Layout, src_segments: Tensor | None = None, **inputs: Tensor
    ) -> Tensor:
        """Without `src_types`, the input is text: all types are 0, but for the segment."""
        types = inputs.pop("src_types", None)
        if types is None:
            types = tokens.new_zeros(len(tokens), TYPES)
            types[:, SEGMENT] = 0 if src_segments is None else src_segments
        if self.resets:
            inputs["src_positions"] = _positions_in_cells(types, layout)
        x = super().embed(tokens, layout, types[:, SEGMENT], **inputs)
        return x + sum(table(ids) for table, ids in zip(self.types, types.unbind(1), strict=True))


def _positions_in_cells(types: Tensor, layout: lmkit.Layout) -> Tensor:
    """As in TAPAS, each token's distance from the first one of its sample that has its row and column."""
    positions = layout.positions
    samples = (positions == 0).cumsum(0)
    cells = samples << 32 | types[:, ROW] << 16 | types[:, COLUMN]
    ordered, tokens = cells.sort(stable=True)  # `unique` would make the host wait for a GPU
    return positions - positions[tokens[torch.searchsorted(ordered, cells)]]


@lmkit.register_model("table_encoder", dataclass=TableEncoderConfig)
class TableEncoder(lmkit.Encoder):
    """For a task that asks for a start and an end of each token, the span heads are its output."""

    def __init__(self, cfg: TableEncoderConfig, task: lmkit.Task) -> None:
        super().__init__(cfg, task)
        self.points = task.heads.token_classes == 2
        self.asking, self.starts_anew = task.dictionary.specials.get("question", -1), cfg.new_span_head
        names = ["start", "end"] if self.points or hasattr(task.cfg, "row_column_loss") else []
        names += ["row", "column"] if getattr(task.cfg, "row_column_loss", "none") != "none" else []
        width = cfg.encoder_embed_dim
        self.heads = nn.ModuleDict({name: nn.Linear(width, width, bias=False) for name in names})
        lmkit.initialize_normal(self.heads, std=1 / width)  # so that the first scores are nearly equal
        if self.points:
            self.token_classifier = None

    @classmethod
    def build_stack(cls, cfg: TableEncoderConfig, spec: lmkit.StackSpec) -> lmkit.Stack:
        return lmkit.Stack(spec, TableEmbeddings(spec, cfg))

    def adapt_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Types that a text model lacks start at zero, so that its outputs stay what they were."""
        super().adapt_pretrained(weights)
        for name, weight in self.state_dict().items():
            if ".embeddings.types." in name:
                weights.setdefault(name, torch.zeros_like(weight))
            elif name.startswith("heads.") and self.starts_anew:
                weights.pop(name, None)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        features_only: bool = False,
        *more: Any,
        **inputs: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Spans are asked for at the first `[QUESTION]`, or at the first token if there is none."""
        output, extra = super().forward(src_tokens, src_lengths, features_only or self.points, *more, **inputs)
        if features_only or not self.points:
            return output, extra
        questions = (src_tokens == self.asking).byte().argmax(1, keepdim=True)
        scores = self.scores(output, questions)
        return torch.stack([scores["start"][:, 0], scores["end"][:, 0]], dim=-1), extra

    def scores(self, features: Tensor, questions: Tensor) -> dict[str, Tensor]:
        """For each head, `(W q) . h`: [batch, questions, length], from the questions' positions."""
        asked = features.gather(1, questions[..., None].expand(-1, -1, features.size(2)))
        return {name: (head(asked) @ features.mT).float() for name, head in self.heads.items()}


def _preset(layers: int, width: int) -> Any:
    bert = lmkit.bert_preset(layers, width)

    def preset(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**bert(given), "num_segments": 0}  # the first of the seven types is the segment

    return preset


lmkit.register_model_architecture("table_encoder", "tapas_small")(_preset(2, 128))
lmkit.register_model_architecture("table_encoder", "tapas_base")(_preset(12, 768))
lmkit.register_model_architecture("table_encoder", "tapas_large")(_preset(24, 1024))
