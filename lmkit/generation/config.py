"""Applying a Hugging Face model's generation_config.json. Each key is followed, known to be harmless, or refused."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from lmkit.config.resolve import Resolved, Schema, resolve
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.generation.sampling import Sampling
from lmkit.messages import notice

_SCHEMA = Schema({"generation": Sampling}, {})
_DEFAULT_TOP_K = 50  # what transformers samples from when a config names no top_k

FOLLOWED = ("eos_token_id", "do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "repetition_penalty")
HARMLESS = (
    # --max-new-tokens and --num-samples, which always have a value, take the place of these.
    *("max_length", "max_time", "num_return_sequences"),
    # The tokenizer adds a prompt's start token, and lmkit needs no padding token.
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    # These choose how transformers computes a text, or what it returns with it.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    # Speculative decoding gives the same text.
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("assistant_ensemble_weight", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # These matter only in beam search, and num_beams is refused.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
    *("_from_model_config", "transformers_version"),
)
# Each key that lmkit cannot follow, with the value at which it has no effect.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1, "min_length": 0, "min_new_tokens": 0, "stop_strings": [], "penalty_alpha": 0, "dola_layers": None,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "force_words_ids": [], "constraints": [],
    "exponential_decay_length_penalty": None, "token_healing": False, "guidance_scale": 1, "watermarking_config": None,
}  # fmt: skip
UNSUPPORTED_IN_SAMPLING: dict[str, Any] = {
    "min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
}  # fmt: skip


def sampling_for(config: Mapping[str, Any], user: Sequence[Setting]) -> Sampling:
    """Return the decoding options that the `user` has set, with defaults from the model's generation `config`."""
    return with_model_defaults(resolve(_SCHEMA, user), config)


def with_model_defaults(resolved: Resolved, config: Mapping[str, Any]) -> Sampling:
    """Return a command's decoding options, with defaults from `config`, the model's `generation_config.json`."""
    how: Sampling = resolved.sections["generation"]
    if how.ignore_generation_config:
        return how
    given = {key.removeprefix("generation.") for key in resolved.given}
    asks_for_greedy = how.greedy or how.temperature == 0 or "sampling" in given
    samples = not how.is_greedy or (bool(config.get("do_sample")) and not asks_for_greedy)

    unsupported = UNSUPPORTED | UNSUPPORTED_IN_SAMPLING if samples else UNSUPPORTED
    for key, neutral in unsupported.items():
        if config.get(key) not in (None, neutral):
            raise UserError(
                f"The model's generation config has {key} = {config[key]!r}, which lmkit has no equivalent of. "
                "To generate without it, add --ignore-generation-config."
            )

    defaults = {key: config.get(key) for key in ("max_new_tokens", "repetition_penalty")}
    if samples and config.get("do_sample"):
        defaults |= {"sampling": True, "top_k": config.get("top_k", _DEFAULT_TOP_K)}
    if samples:
        defaults |= {key: config[key] for key in ("temperature", "top_k", "top_p") if key in config}
    defaults = {key: value for key, value in defaults.items() if value is not None and key not in given}
    if not defaults:
        return how
    settings = [Setting(key, value, f"The model's generation config: {key}") for key, value in defaults.items()]
    checked = resolve(_SCHEMA, settings).sections["generation"]
    notice(f"From the model's generation config: {', '.join(f'{key} {value}' for key, value in defaults.items())}.")
    return dataclasses.replace(how, **{key: getattr(checked, key) for key in defaults})
