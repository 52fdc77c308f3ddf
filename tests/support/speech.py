"""Made-up audio, and a speech encoder with random weights."""

import numpy as np
import torch
import transformers

from support import ROOT

PLUGIN = ROOT / "examples/speech_span_qa"
USER = f"--user-dir {PLUGIN}"
TASK = f"{USER} --task speech_span_qa"


def tones(seconds, rate=16000, seed=0):
    """Another pitch in each tenth of a second."""
    times = np.arange(round(seconds * rate)) / rate
    pitches = 10 * np.random.default_rng(seed).integers(20, 200, 1 + int(seconds * 10))
    return (0.4 * np.sin(2 * np.pi * times * pitches[(times * 10).astype(int)])).astype(np.float32)


def tiny_encoder(kind="hubert", stable=False):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    norms = {"do_stable_layer_norm": stable, "feat_extract_norm": "layer" if stable else "group"}
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes, **norms)).save_pretrained(
        "encoder"
    )
    return "encoder"
