"""Converting TAPAS models to and from Hugging Face."""

from typing import Any, ClassVar

import torch
from torch import Tensor

import lmkit

from .evidence import TYPES
from .model import TableEncoder, TableEncoderConfig

_POSITIONS, _SEGMENTS = "stack.embeddings.positions.weight", "stack.embeddings.segments.weight"
_FIRST_TYPE = "stack.embeddings.types.0.weight"


@lmkit.register_huggingface_family("tapas")
class Tapas(lmkit.BertFamily):
    """Converts TAPAS with its masked language modelling head. Its other heads have no equivalent here."""

    arch, body, pretraining_kind, kinds = "tapas_base", "tapas", "MaskedLM", ()
    keys: ClassVar = {ours: theirs for ours, theirs in lmkit.BertFamily.keys.items() if ours != "num_segments"}
    followed_keys = (*lmkit.BertFamily.followed_keys, "type_vocab_sizes", "reset_position_index_per_cell")
    harmless_keys = (
        *("max_num_rows", "max_num_columns"),  # the largest table that transformers takes
        # The others describe the heads that select cells and aggregate them, which are left out.
        *("positive_label_weight", "temperature", "use_gumbel_for_cells", "cell_selection_preference"),
        *("average_logits_per_cell", "select_one_column", "allow_empty_column_selection", "disable_per_token_loss"),
        *("init_cell_selection_weights_to_zero", "num_aggregation_labels", "aggregation_labels"),
        *("no_aggregation_label_index", "aggregation_loss_weight", "aggregation_temperature"),
        *("use_gumbel_for_aggregation", "average_approximation_function", "use_answer_as_supervision"),
        *("answer_loss_importance", "use_normalized_answer_loss", "huber_loss_delta", "answer_loss_cutoff"),
    )

    @classmethod
    def accepts(cls, loaded: lmkit.LoadedModel) -> bool:
        return type(loaded.model) is TableEncoder

    def options(self, config: Any) -> TableEncoderConfig:
        return TableEncoderConfig(
            **vars(super().options(config)),
            type_vocab_sizes=list(config.type_vocab_sizes),
            reset_positions=config.reset_position_index_per_cell,
        )

    def config(self, loaded: lmkit.LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        """Return the arguments of `TapasConfig`, and adapt the weights of a model that began as BERT or RoBERTa.

        Its segment embeddings are added to the first type embedding, and RoBERTa's unused positions are removed.
        """
        cfg = loaded.cfg.model
        if cfg.family == "modernbert":
            lmkit.require_options(cfg, self.name, family="bert")
        options = super().config(loaded, weights)
        segments = weights.pop(_SEGMENTS)
        kinds = torch.arange(len(weights[_FIRST_TYPE])).clamp(max=len(segments) - 1)
        weights[_FIRST_TYPE] = weights[_FIRST_TYPE] + segments[kinds]
        weights[_POSITIONS] = weights[_POSITIONS][-options["max_position_embeddings"] :]
        del options["type_vocab_size"], options["classifier_dropout"]
        return options | {
            "type_vocab_sizes": cfg.type_vocab_sizes,
            "reset_position_index_per_cell": cfg.reset_positions,
        }

    def links(self, options: Any, kind: str) -> list[lmkit.Link]:
        types = [
            lmkit.Link(f"stack.embeddings.types.{number}", f"tapas.embeddings.token_type_embeddings_{number}")
            for number in range(TYPES)
        ]
        return [*super().links(options, kind), *types]
