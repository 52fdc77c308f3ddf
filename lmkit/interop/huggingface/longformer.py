"""Converting Longformer to and from Hugging Face."""

from typing import Any

from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.bert import Roberta
from lmkit.models.encoder.config import EncoderConfig
from lmkit.models.heads import copy_global_projections
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel


@register_huggingface_family("longformer")
class Longformer(Roberta):
    """Converts Longformer: RoBERTa with an attention window, and separate projections for global tokens.

    Hugging Face's window counts the tokens on both sides, and lmkit's those on one side.
    """

    arch, body, is_long = "longformer", "longformer", True
    followed_keys = (*Roberta.followed_keys, "attention_window", "sep_token_id")
    harmless_keys = ("onnx_export",)  # it selects other operators, which compute the same

    def options(self, config: Any) -> EncoderConfig:
        options, given = super().options(config), config.attention_window
        windows = [window // 2 for window in ([given] if isinstance(given, int) else given)]
        options.attention_window, options.global_tokens = max(windows), True
        options.attention_windows = windows if len(set(windows)) > 1 else []
        return options

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg, options = loaded.cfg.model, super().config(loaded, weights)
        require_options(cfg, self.name, global_attention_every=0)
        windows = cfg.attention_windows or [cfg.attention_window] * cfg.encoder_layers
        if not all(windows):
            raise UserError(f"{self.name} needs an --attention-window of at least 1.")
        copy_global_projections(weights, [name.replace(".qkv.", ".global_qkv.") for name in weights])
        del options["classifier_dropout"]
        separator = loaded.task.dictionary.special("eos")
        return options | {"attention_window": [2 * window for window in windows], "sep_token_id": separator}

    def links(self, options: EncoderConfig, kind: str) -> list[Link]:
        own = Link("attention.global_qkv", [f"attention.self.{part}_global" for part in ("query", "key", "value")])
        return [*super().links(options, kind), *block_links(options.encoder_layers, "longformer.encoder.layer", [own])]
