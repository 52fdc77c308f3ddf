"""Tiny Hugging Face folders, written by transformers itself."""

import json
from pathlib import Path

import pytest
import torch

from support import randomise

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<stop>", "red", "green", "blue", "sky", "sea", "leaf", "<mask>"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 40}
OPTIONS = {
    "distilbert": {"hidden_dim": 24},
    "gpt2": {"n_inner": 24},
    "longformer": {"intermediate_size": 24, "attention_window": 4},
    "modernbert": {"intermediate_size": 24, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
}


def save_tokenizer(folder, single="<s> $A </s>", pair=None, **options):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pair = pair or f"{single} $B:1" + (" </s>:1" if single.endswith("</s>") else "")
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names | options).save_pretrained(folder)


def tiny_config(model_type, **changes):
    ids = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    options = SIZES | ids | OPTIONS.get(model_type, {"intermediate_size": 24})
    return transformers.AutoConfig.for_model(model_type, **options | changes)


def save_model(folder, model_type, kind, dtype=torch.float32, **changes):
    """A model with random weights, and no tokenizer."""
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(tiny_config(model_type, **changes))
    randomise(model, std=0.4).to(dtype).eval().save_pretrained(folder)
    return model


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))
