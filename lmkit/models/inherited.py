"""The settings of a Hugging Face model besides its weights, such as stop tokens. A checkpoint's assets keep them."""

import json
from collections.abc import Mapping
from typing import Any

from lmkit.data.dictionary import Dictionary

GENERATION_CONFIG = "generation_config.json"  # as Hugging Face writes it
HUGGINGFACE_ORIGIN = "huggingface_origin.json"  # the dtype, the chat template, and config keys that only exports need
CHAT_TEMPLATE = "chat_template.jinja"  # among a tokenizer's files, as Hugging Face writes it
STOP_TOKENS = "stop_tokens.json"  # the ids that end a chat model's answer; they replace those of the generation config
PROBLEM_TYPE = "problem_type.txt"  # of a classifier or its data; empty if an imported model's config had none

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


def problem_type(assets: Mapping[str, bytes], outputs: int) -> str:
    """Return a classifier's Hugging Face `problem_type`: single-label, multi-label or regression.

    It is read from `assets`, the small files in a checkpoint. If they have none, a classifier with one output is a
    regression, and any other is single-label.
    """
    if named := assets.get(PROBLEM_TYPE):
        return named.decode()
    return REGRESSION if outputs == 1 else SINGLE_LABEL


def generation_config(assets: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the Hugging Face generation config among a checkpoint's small files (`assets`), or an empty dict.

    It includes the stop tokens that instruction tuning has recorded.
    """
    config = dict(json.loads(assets.get(GENERATION_CONFIG, b"{}")))
    if STOP_TOKENS in assets:
        config["eos_token_id"] = json.loads(assets[STOP_TOKENS])
    return config


def stop_tokens(assets: Mapping[str, bytes], dictionary: Dictionary) -> list[int]:
    """Return the ids that end a generated text: those of the generation config, or else the end token."""
    ids = generation_config(assets).get("eos_token_id")
    if ids is None:
        ids = dictionary.specials.get("eos", [])
    return [ids] if isinstance(ids, int) else list(ids)


def assets_after_training(assets: Mapping[str, bytes], dictionary: Dictionary) -> dict[str, bytes]:
    """Return those of a checkpoint's small files (`assets`) from Hugging Face that stay valid after more training.

    They are the record of the model's Hugging Face origin, and its generation config, to whose stop tokens the end
    token of the new data's `dictionary` is added. The `problem_type` is dropped, since the new data decides it.
    """
    kept = {name: assets[name] for name in (HUGGINGFACE_ORIGIN, GENERATION_CONFIG) if name in assets}
    stops, eos = stop_tokens(assets, dictionary), dictionary.specials.get("eos")
    if GENERATION_CONFIG in kept and STOP_TOKENS in assets:
        kept[GENERATION_CONFIG] = json.dumps(generation_config(assets)).encode()
    if GENERATION_CONFIG in kept and eos is not None and eos not in stops:
        kept[GENERATION_CONFIG] = json.dumps(generation_config(assets) | {"eos_token_id": [*stops, eos]}).encode()
    return kept
