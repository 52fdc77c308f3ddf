"""The files of a peft adapter, and loading the transformers model that it goes onto."""

from collections.abc import Mapping
from typing import Any

import torch

from lmkit.data.tokenizers.huggingface import huggingface_location, quiet_transformers

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD_CONFIG = "head_config.json"  # lmkit's addition: a classifier's labels, for which peft's files have no place
PREFIX = "base_model.model."  # of the name of each tensor
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # after a layer's name: its rows at `trainable_token_indices`
# peft's `task_type` for each head, which is named by what follows `AutoModelFor` in the name of transformers' class.
TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "": "FEATURE_EXTRACTION",
}


def load_model(source: str, class_name: str, head_config: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """Return a transformers model in float32, and the names of the weights that its files lack.

    Args:
        source: A Hugging Face folder, or `hf:NAME`.
        class_name: The class in transformers, such as "AutoModelForCausalLM".
        head_config: Keys that replace those of its config, such as `num_labels`.
    """
    with quiet_transformers(source) as transformers:
        model, report = getattr(transformers, class_name).from_pretrained(
            **huggingface_location(source),
            **head_config,
            dtype=torch.float32,
            attn_implementation="eager",  # the config could name a kernel that must be downloaded
            ignore_mismatched_sizes=bool(head_config),
            output_loading_info=True,
        )
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def grow_vocabulary(model: Any, size: int, source: str) -> None:
    """Give a transformers model embeddings for `size` tokens if it has fewer. The new rows are random."""
    if size > len(model.get_input_embeddings().weight):
        with quiet_transformers(source):
            model.resize_token_embeddings(size, mean_resizing=False)


def is_transposed(model: Any, module: str) -> bool:
    """Return whether the named linear layer stores its weight as [inputs, outputs], as GPT-2's do."""
    return type(model.get_submodule(module)).__name__ == "Conv1D"
