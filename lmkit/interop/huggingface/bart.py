"""Converting the Hugging Face model types that descend from fairseq's transformer: BART, Marian, M2M-100 and FSMT."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.errors import UserError
from lmkit.interop.base import Link, require_options
from lmkit.interop.fairseq.names import stack_links
from lmkit.interop.huggingface.encoder_decoders import SIDES, SOURCE_TOKENS, EncoderDecoderFamily
from lmkit.interop.huggingface.generation_config import translation_config
from lmkit.models.encoder_decoder.config import EncoderDecoderConfig
from lmkit.modules.embeddings import sinusoids
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel

# Maps each lmkit option that has a direct equivalent to its key in the transformers config.
_KEYS = {
    **{f"{side}_layers": f"{side}_layers" for side in SIDES},
    **{f"{side}_ffn_embed_dim": f"{side}_ffn_dim" for side in SIDES},
    **{f"{side}_attention_heads": f"{side}_attention_heads" for side in SIDES},
    **{name: name for name in ("dropout", "attention_dropout", "activation_dropout")},
}
_FOLLOWED = (
    *_KEYS.values(),
    *("d_model", "max_position_embeddings", "activation_function", "scale_embedding", "tie_word_embeddings"),
    *("decoder_start_token_id", "is_decoder", "prefix"),
)
_HARMLESS = (
    *("init_std", "classifier_dropout", "encoder_layerdrop", "decoder_layerdrop"),  # they act only in training
    "forced_eos_token_id",  # it counts only as a part of the generation config
)
_BIAS = "final_logits_bias"
_FAIRSEQ_PAD = 1  # M2M-100 and FSMT count positions from the id after the padding id, and lmkit from 2


class _TransformerFamily(EncoderDecoderFamily):
    """The base of the model types that have the layers of fairseq's transformer, under the same names.

    Attributes:
        family: The `--family` of an imported model.
        design: The values of the options in which these model types differ.
    """

    family: ClassVar[Any] = "transformer"
    design: ClassVar[dict[str, bool]]
    harmless_keys: ClassVar[tuple[str, ...]] = _HARMLESS

    def options(self, config: Any) -> EncoderDecoderConfig:
        self.require(config, is_decoder=False)
        same: dict[str, Any] = {ours: getattr(config, theirs) for ours, theirs in _KEYS.items()} | self.design
        return EncoderDecoderConfig(
            self.family,
            encoder_embed_dim=config.d_model,
            decoder_embed_dim=config.d_model,
            max_source_positions=config.max_position_embeddings,
            max_target_positions=config.max_position_embeddings,
            activation_fn=self.our_activation(config, "activation_function"),
            no_scale_embedding=not config.scale_embedding,
            **same,
        )

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        model: Any = loaded.model
        shared = super().config(loaded, weights)
        require_options(cfg, self.name, head_dim=None, gated_ffn=False, scale_output=False, norm_eps=1e-5)
        self.convert_design(loaded, weights)
        return {
            **shared,
            **{theirs: getattr(cfg, ours) for ours, theirs in _KEYS.items()},
            **{f"{side}_layerdrop": 0.0 for side in SIDES},
            "forced_eos_token_id": translation_config(loaded).get("forced_eos_token_id"),
            "max_position_embeddings": max(model.max_source_positions, model.max_target_positions),
            "activation_function": self.their_activation(cfg.activation_fn),
            "scale_embedding": not cfg.no_scale_embedding,
        }

    def convert_design(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> None:
        """For an export: edit the weights to suit this type's `design`, or raise a `UserError` that names an option."""
        require_options(loaded.cfg.model, self.name, no_token_positional_embeddings=False, **self.design)

    def links(self, options: EncoderDecoderConfig, kind: str) -> list[Link]:
        encoder = stack_links("encoder", "model.encoder", options.encoder_layers)
        decoder = stack_links("decoder", "model.decoder", options.decoder_layers)
        return [*encoder, *decoder, Link("head", self.head)]

    def before_import(self, theirs: dict[str, Tensor], missing: set[str], options: EncoderDecoderConfig) -> None:
        super().before_import(theirs, missing, options)
        bias = theirs.pop(_BIAS, None)
        if bias is not None and _BIAS not in missing and bias.any():
            theirs[f"{self.head}.bias"] = bias[0]
        if options.encoder_learned_pos:
            return
        for name in (f"model.{side}.embed_positions.weight" for side in SIDES):
            table = theirs.pop(name, None)
            if table is not None and name not in missing:
                self._check_sinusoids(name, table)
            missing.discard(name)

    def _check_sinusoids(self, name: str, table: Tensor) -> None:
        """Raise a `UserError` if a stored table of positions, which transformers would use, is not the usual one."""
        style, first = ("marian", 0) if self.family == "marian" else ("fairseq", _FAIRSEQ_PAD + 1)
        expected = sinusoids(torch.arange(first, len(table)), table.size(1), style)
        if not torch.allclose(table[first:].float(), expected, atol=5e-3):  # it may have been stored in 16 bits
            raise UserError(f"{self.name} has other values in {name} than its model type's sinusoids.")

    def before_export(self, theirs: dict[str, Tensor], model: nn.Module) -> None:
        super().before_export(theirs, model)
        own = model.state_dict()
        if _BIAS in own:  # it starts as zeros
            theirs[_BIAS] = theirs.pop(f"{self.head}.bias", own[_BIAS][0])[None]
        for name in (f"model.{side}.embed_positions.weight" for side in SIDES):
            if name in own:
                theirs.setdefault(name, own[name])  # the sinusoids, which transformers has computed


def _design(pre_norm: bool = False, learned_pos: bool = False, embedding_norm: bool = False) -> dict[str, bool]:
    return {
        **{f"{side}_normalize_before": pre_norm for side in SIDES},
        **{f"{side}_learned_pos": learned_pos for side in SIDES},
        "layernorm_embedding": embedding_norm,
    }


@register_huggingface_family("bart")
class Bart(_TransformerFamily):
    """Converts BART: post-norm blocks, learned positions, and a norm after the embeddings."""

    arch, family, design = "bart_base", "bart", _design(learned_pos=True, embedding_norm=True)
    followed_keys = _FOLLOWED

    @classmethod
    def is_nearest_to(cls, cfg: EncoderDecoderConfig) -> bool:
        return cfg.family in ("transformer", "bart") and not cfg.encoder_normalize_before and cfg.layernorm_embedding

    def convert_design(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> None:
        """Give the encoder and the decoder tables of positions of one length, whatever kind of positions they have."""
        model: Any = loaded.model
        specs = {"encoder": model.encoder.spec, "decoder": model.decoder.spec}
        rows = max(spec.max_positions + spec.position_offset for spec in specs.values())
        for side, spec in specs.items():
            name = f"{side}.embeddings.positions.weight"
            if spec.positions == "learned":
                weights[name] = F.pad(weights[name], (0, 0, 0, rows - len(weights[name])))
            elif spec.positions == "sinusoidal":
                weights[name] = sinusoids(torch.arange(rows), spec.width)
            else:
                weights[name] = torch.zeros(rows, spec.width)


@register_huggingface_family("marian")
class Marian(_TransformerFamily):
    """Converts Marian: post-norm blocks, sinusoids of its own, and a bias on the logits."""

    arch, family, design, has_two_vocabularies = "transformer", "marian", _design(), True
    followed_keys = (*_FOLLOWED, "decoder_vocab_size", "share_encoder_decoder_embeddings")

    @classmethod
    def is_nearest_to(cls, cfg: EncoderDecoderConfig) -> bool:
        return cfg.family == "marian"

    def options(self, config: Any) -> EncoderDecoderConfig:
        if config.d_model % 2:
            raise UserError(f"{self.name} has d_model = {config.d_model}, and lmkit's sinusoids need an even width.")
        return super().options(config)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        shares_inputs = bool(cfg.share_all_embeddings or cfg.share_encoder_decoder_embed)
        return super().config(loaded, weights) | {
            "vocab_size": len(weights[SOURCE_TOKENS]),
            "decoder_vocab_size": len(loaded.task.dictionary),
            "share_encoder_decoder_embeddings": shares_inputs,
            "tie_word_embeddings": bool(cfg.share_all_embeddings or cfg.share_decoder_input_output_embed),
        }


class _FairseqPositionsFamily(_TransformerFamily):
    """The base of the model types that have fairseq's sinusoids, and no bias on the logits."""

    arch = "transformer"

    def options(self, config: Any) -> EncoderDecoderConfig:
        if config.pad_token_id != _FAIRSEQ_PAD or config.decoder_start_token_id == _FAIRSEQ_PAD:
            raise UserError(
                f"{self.name} has pad_token_id = {config.pad_token_id} and decoder_start_token_id = "
                f"{config.decoder_start_token_id} in its config. Its positions depend on them, and lmkit follows "
                f"only the padding id {_FAIRSEQ_PAD} with another start."
            )
        return super().options(config)

    def convert_design(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> None:
        super().convert_design(loaded, weights)
        require_options(loaded.cfg.model, self.name, output_bias=False)
        if loaded.task.dictionary.specials.get("pad") != _FAIRSEQ_PAD:
            raise UserError(
                f"This design of model is {self.name}, whose positions need a padding token with the id "
                f"{_FAIRSEQ_PAD}, and this --tokenizer has none. A bart_* or t5_* model exports with any tokenizer."
            )


@register_huggingface_family("m2m_100")
class M2M100(_FairseqPositionsFamily):
    """Converts M2M-100 and NLLB, which are fairseq's pre-norm transformer. So is lmkit's default translation model."""

    design = _design(pre_norm=True)
    followed_keys = _FOLLOWED

    @classmethod
    def is_nearest_to(cls, cfg: EncoderDecoderConfig) -> bool:
        return cfg.family in ("transformer", "bart") and cfg.encoder_normalize_before


@register_huggingface_family("fsmt")
class Fsmt(_FairseqPositionsFamily):
    """Converts FSMT, which is fairseq's post-norm transformer, with one dictionary or two."""

    design, head, has_two_vocabularies = _design(), "model.decoder.output_projection", True
    followed_keys = (*_FOLLOWED, "src_vocab_size", "tgt_vocab_size")
    harmless_keys = (*_HARMLESS, "langs", "max_length", "num_beams", "length_penalty", "early_stopping")

    @classmethod
    def is_nearest_to(cls, cfg: EncoderDecoderConfig) -> bool:
        return not (cfg.family in ("t5", "marian") or cfg.encoder_normalize_before or cfg.layernorm_embedding)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        task = loaded.cfg.task
        return super().config(loaded, weights) | {
            "src_vocab_size": len(weights[SOURCE_TOKENS]),
            "tgt_vocab_size": len(loaded.task.dictionary),
            "langs": [getattr(task, f"{side}_lang", None) or side for side in ("source", "target")],
            "use_cache": False,  # with the cache, a pass over a whole target would see later tokens
        }
