"""The encoder with TAPAS's type embeddings, and the heads that find the answer to a `[QUESTION]` token."""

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
    type_vocab_sizes: list[int] = lmkit.option(
        list(TYPE_SIZES),
        "the sizes of TAPAS's seven type embeddings: segment, column, row, previous label, rank, inverse rank and "
        "numeric relation",
        min=1,
    )
    reset_positions: bool = lmkit.option(
        False, "restart the position count in each table cell, as TAPAS's reset models do"
    )
    new_span_head: bool = lmkit.option(
        False,
        "when fine-tuning, initialize the span heads at random instead of loading them, as ReasonBERT's authors do",
        tunable=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        least = (2, 129, 128, 1, 129, 129, 1)
        sizes = self.type_vocab_sizes
        if len(sizes) != TYPES or any(size < minimum for size, minimum in zip(sizes, least, strict=True)):
            raise lmkit.UserError(f"--type-vocab-sizes takes seven sizes of at least {','.join(map(str, least))}.")


class TableEmbeddings(lmkit.Embeddings):
    """Adds TAPAS's seven type embeddings, which tell a token's segment, column, row and rank, to the usual ones."""

    def __init__(self, spec: lmkit.StackSpec, cfg: TableEncoderConfig) -> None:
        super().__init__(spec)
        self.types = nn.ModuleList(nn.Embedding(size, spec.width) for size in cfg.type_vocab_sizes)
        self.uses_types = True  # if not, every input is read as plain text of one segment
        self.reset_positions = cfg.reset_positions
        if self.reset_positions and spec.positions != "learned":
            raise lmkit.UserError("--reset-positions needs a model with learned positions. Drop it.")

    def embed(
        self, tokens: Tensor, layout: lmkit.Layout, src_segments: Tensor | None = None, **inputs: Tensor
    ) -> Tensor:
        """Return the summed embeddings, [tokens, width], of packed token ids.

        `src_types` is [tokens, 7]. Without it, the input is plain text, and every type but the segment is 0.
        """
        types = inputs.pop("src_types", None)
        if types is None:
            types = tokens.new_zeros(len(tokens), TYPES)
            types[:, SEGMENT] = 0 if src_segments is None else src_segments
        if not self.uses_types:
            types = torch.zeros_like(types)
        if self.reset_positions:
            inputs["src_positions"] = _positions_in_cells(types, layout)
        x = super().embed(tokens, layout, types[:, SEGMENT], **inputs)
        return x + sum(table(ids) for table, ids in zip(self.types, types.unbind(1), strict=True))


def _positions_in_cells(types: Tensor, layout: lmkit.Layout) -> Tensor:
    """Return each token's distance from the sample's first token with the same row and column, as TAPAS does."""
    positions = layout.positions
    samples = (positions == 0).cumsum(0)
    cells = samples << 32 | types[:, ROW] << 16 | types[:, COLUMN]
    ordered, tokens = cells.sort(stable=True)  # `unique` would make the host wait for a GPU
    return positions - positions[tokens[torch.searchsorted(ordered, cells)]]


@lmkit.register_model("table_encoder", dataclass=TableEncoderConfig)
class TableEncoder(lmkit.Encoder):
    """lmkit's encoder with `TableEmbeddings`, and with heads that score an answer's start, end, row and column.

    If the task asks for span logits, `forward` returns those of the start and end heads.
    """

    def __init__(self, cfg: TableEncoderConfig, task: lmkit.Task) -> None:
        super().__init__(cfg, task)
        self.predicts_spans = task.heads.predicts_spans
        self.question_id = task.dictionary.specials.get("question", -1)
        self.new_span_head = cfg.new_span_head
        embeddings = self.stack.embeddings
        assert isinstance(embeddings, TableEmbeddings)
        embeddings.uses_types = getattr(task.cfg, "token_types", True)
        names = ["start", "end"] if self.predicts_spans or hasattr(task.cfg, "row_column_loss") else []
        if getattr(task.cfg, "row_column_loss", "none") != "none":
            names += ["row", "column"]
        width = cfg.encoder_embed_dim
        self.heads = nn.ModuleDict({name: nn.Linear(width, width, bias=False) for name in names})
        lmkit.initialize_normal(self.heads, std=1 / width)  # so that the first scores are nearly equal
        if self.predicts_spans:
            self.token_classifier = None

    @classmethod
    def build_stack(cls, cfg: TableEncoderConfig, spec: lmkit.StackSpec) -> lmkit.Stack:
        return lmkit.Stack(spec, TableEmbeddings(spec, cfg))

    def adapt_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Start the type embeddings that a text model lacks at zero, so that its outputs do not change."""
        super().adapt_pretrained(weights)
        for name, weight in self.state_dict().items():
            if ".embeddings.types." in name:
                weights.setdefault(name, torch.zeros_like(weight))
            elif name.startswith("heads.") and self.new_span_head:
                weights.pop(name, None)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        features_only: bool = False,
        *more: Any,
        **inputs: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the start and end logits, [batch, length, 2], if the task asks for spans, or else `Encoder`'s output.

        The logits answer the first `[QUESTION]` token, or the first token of a sample that has none.
        """
        output, extra = super().forward(src_tokens, src_lengths, features_only or self.predicts_spans, *more, **inputs)
        if features_only or not self.predicts_spans:
            return output, extra
        questions = (src_tokens == self.question_id).byte().argmax(1, keepdim=True)
        scores = self.scores(output, questions)
        return torch.stack([scores["start"][:, 0], scores["end"][:, 0]], dim=-1), extra

    def scores(self, features: Tensor, questions: Tensor) -> dict[str, Tensor]:
        """Return each head's score of every token for every question, as [batch, questions, length].

        Args:
            features: The encoder's output, [batch, length, width].
            questions: The positions of the `[QUESTION]` tokens, [batch, questions].
        """
        question_features = features.gather(1, questions[..., None].expand(-1, -1, features.size(2)))
        return {name: (head(question_features) @ features.mT).float() for name, head in self.heads.items()}


def _preset(layers: int, width: int) -> Any:
    """Return the preset of a TAPAS model with BERT's block at these sizes."""
    bert = lmkit.bert_preset(layers, width)

    def preset(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**bert(given), "num_segments": 0}  # the first of the seven types is the segment

    return preset


lmkit.register_model_architecture("table_encoder", "tapas_small")(_preset(2, 128))
lmkit.register_model_architecture("table_encoder", "tapas_base")(_preset(12, 768))
lmkit.register_model_architecture("table_encoder", "tapas_large")(_preset(24, 1024))
