"""One layer's features from a Hugging Face HuBERT or wav2vec 2.0 model."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import lmkit

_TYPES = ("hubert", "wav2vec2", "wavlm")
_CONTEXT = 50  # frames on each side of a chunk, which are encoded and not used
_AUTHORS_LAYER = (22, 24)


class SpeechEncoder:
    def __init__(self, source: str, layer: int | None, chunk_seconds: float) -> None:
        folder = Path(source).expanduser()
        if not source.startswith("hf:") and not folder.is_dir():
            raise lmkit.UserError(f"--encoder {source} does not exist. For a model on the hub, write hf:{source}.")
        self.source = source if source.startswith("hf:") else str(folder.resolve())
        with lmkit.quiet_transformers(source) as transformers:
            location = lmkit.huggingface_location(source)
            config = transformers.AutoConfig.from_pretrained(**location)
            if config.model_type not in _TYPES:
                raise lmkit.UserError(f"--encoder {source} is a {config.model_type}, not one of {', '.join(_TYPES)}.")
            depth = config.num_hidden_layers
            self.layer = layer if layer is not None else _AUTHORS_LAYER[0] if depth == _AUTHORS_LAYER[1] else depth // 2
            if self.layer > depth:
                raise lmkit.UserError(f"--layer {layer} is beyond the {depth} layers of {source}.")
            model = transformers.AutoModel.from_pretrained(**location).float().eval()
            try:
                inputs = transformers.Wav2Vec2FeatureExtractor.from_pretrained(**location)
                self.rate, self._normalises = inputs.sampling_rate, inputs.do_normalize
            except OSError:  # a model may come without it
                self.rate, self._normalises = 16_000, config.feat_extract_norm == "layer"
        del model.encoder.layers[self.layer :]
        if config.do_stable_layer_norm:  # that norm comes after the layers, and is no part of any
            model.encoder.layer_norm = torch.nn.Identity()
        model.adapter = None
        self._device = lmkit.default_device()
        self._model, self.width = model.to(self._device), config.hidden_size
        strides = config.conv_stride
        self._hop = math.prod(strides)
        self._field = 1 + sum((size - 1) * math.prod(strides[:n]) for n, size in enumerate(config.conv_kernel))
        self.frame_seconds = self._hop / self.rate
        self._chunk = max(round(chunk_seconds / self.frame_seconds), 1)

    def features(self, wave: np.ndarray) -> Iterator[np.ndarray]:
        """[frames, width] for each chunk. Frame n starts at n hops however the wave is cut, so times do not drift."""
        frames = max(len(wave) - self._field, 0) // self._hop + 1
        wave = np.pad(wave, (0, max(self._field - len(wave), 0)))
        if self._normalises:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        size = math.ceil(frames / math.ceil(frames / self._chunk))
        for first in range(0, frames, size):
            start, end = max(first - _CONTEXT, 0), first + size + _CONTEXT
            part = wave[start * self._hop : (end - 1) * self._hop + self._field]
            with torch.inference_mode():
                hidden = self._model(torch.from_numpy(part).float().to(self._device)[None]).last_hidden_state[0]
            yield hidden[first - start : first - start + size].cpu().numpy()
