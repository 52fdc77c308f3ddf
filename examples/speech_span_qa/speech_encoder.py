"""Computing the hidden states of one layer of a Hugging Face HuBERT, wav2vec 2.0 or WavLM model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch

import lmkit

_TYPES = ("hubert", "wav2vec2", "wavlm")
_CONTEXT = 50  # the frames on each side of a chunk that are encoded only as context
_DUAL_LAYER, _DUAL_DEPTH = 22, 24

Precision = Literal["fp32", "bf16"]
PRECISION_HELP = (
    "the number format in which the speech model computes; bf16 is faster on a GPU, and on a CPU with AVX-512 BF16 or "
    "AMX, but far slower on other CPUs"
)


def computing_in(precision: Precision, device: torch.device) -> torch.autocast:
    """Return a context in which a speech model computes in this number format."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def require_model(source: str, flag: str) -> None:
    """Raise a `UserError` unless `source`, the value of `flag`, is a folder or names a model on the hub."""
    if not source.startswith("hf:") and not Path(source).expanduser().is_dir():
        raise lmkit.UserError(f"{flag} {source} does not exist. For a model on the hub, write hf:{source}.")


class SpeechEncoder:
    """A pretrained speech model, cut off after one layer.

    Args:
        source: A Hugging Face folder, or `hf:NAME`.
        layer: The layer whose output is used. None means layer 22 of 24, as in DUAL, or else the middle one.
        chunk_seconds: How much audio is encoded at a time.
        precision: The number format in which the model computes.
    """

    def __init__(self, source: str, layer: int | None, chunk_seconds: float, precision: Precision = "fp32") -> None:
        require_model(source, "--encoder")
        self.source = source if source.startswith("hf:") else str(Path(source).expanduser().resolve())
        with lmkit.quiet_transformers(source) as transformers:
            location = lmkit.huggingface_location(source)
            config = transformers.AutoConfig.from_pretrained(**location)
            if config.model_type not in _TYPES:
                raise lmkit.UserError(f"--encoder {source} is a {config.model_type}, not one of {', '.join(_TYPES)}.")
            depth = config.num_hidden_layers
            default_layer = _DUAL_LAYER if depth == _DUAL_DEPTH else depth // 2
            self.layer = default_layer if layer is None else layer
            if self.layer > depth:
                raise lmkit.UserError(f"--layer {layer} is beyond the {depth} layers of {source}.")
            model = transformers.AutoModel.from_pretrained(**location).float().eval()
            try:
                inputs = transformers.Wav2Vec2FeatureExtractor.from_pretrained(**location)
                self.rate, self._normalises = inputs.sampling_rate, inputs.do_normalize
            except OSError:  # the model has no preprocessor_config.json
                self.rate, self._normalises = 16_000, config.feat_extract_norm == "layer"
        del model.encoder.layers[self.layer :]
        if config.do_stable_layer_norm:  # then this norm follows the last layer, and must not follow an earlier one
            model.encoder.layer_norm = torch.nn.Identity()
        model.adapter = None
        self._device, self._precision = lmkit.default_device(), precision
        self._model, self.width = model.to(self._device), config.hidden_size
        strides = config.conv_stride
        self._hop = math.prod(strides)
        self._receptive_field = 1 + sum(
            (size - 1) * math.prod(strides[:n]) for n, size in enumerate(config.conv_kernel)
        )
        self.frame_seconds = self._hop / self.rate
        self._chunk = max(round(chunk_seconds / self.frame_seconds), 1)

    def features(self, wave: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the hidden states of a waveform, [frames, width], for one chunk of audio after another.

        The frames are at the same times whatever the chunk size.
        """
        frames = max(len(wave) - self._receptive_field, 0) // self._hop + 1
        wave = np.pad(wave, (0, max(self._receptive_field - len(wave), 0)))
        if self._normalises:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        size = math.ceil(frames / math.ceil(frames / self._chunk))
        for first in range(0, frames, size):
            start, end = max(first - _CONTEXT, 0), first + size + _CONTEXT
            part = wave[start * self._hop : (end - 1) * self._hop + self._receptive_field]
            with torch.inference_mode(), computing_in(self._precision, self._device):
                hidden = self._model(torch.from_numpy(part).float().to(self._device)[None]).last_hidden_state[0]
            yield hidden[first - start : first - start + size].float().cpu().numpy()
