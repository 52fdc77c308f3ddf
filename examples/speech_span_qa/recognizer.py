"""Speech recognition with the time of each word, by a Hugging Face CTC model or by Whisper."""

from typing import NamedTuple

import numpy as np

import lmkit

from .speech_encoder import Precision, computing_in, require_model

_CHUNK_SECONDS, _CONTEXT_SECONDS = 20, 1  # a CTC model hears a long recording in chunks that overlap
_MARGIN = 0.06  # a CTC model marks a letter in the middle of its sound, so a word lasts about this much longer


class Word(NamedTuple):
    """A recognised word, with its start and its end in seconds."""

    text: str
    start: float
    end: float


class Recognizer:
    """A pretrained speech recogniser.

    Args:
        source: A Hugging Face folder, or `hf:NAME`.
        cpu: Use the CPU even if there is a GPU.
        precision: The number format in which the model computes.
    """

    def __init__(self, source: str, cpu: bool, precision: Precision) -> None:
        require_model(source, "--recognizer")
        self._source, self._precision = source, precision
        with lmkit.quiet_transformers(source) as transformers:
            location = lmkit.huggingface_location(source)
            config = transformers.AutoConfig.from_pretrained(**location)
            self._is_ctc = any(name.endswith("ForCTC") for name in config.architectures or ())
            if not self._is_ctc and config.model_type != "whisper":
                raise lmkit.UserError(
                    f"--recognizer {source} does not transcribe speech. Give Whisper, or a model with a CTC head, "
                    "such as hf:facebook/wav2vec2-base-960h."
                )
            loader = transformers.AutoModelForCTC if self._is_ctc else transformers.AutoModelForSpeechSeq2Seq
            self._pipeline = transformers.pipeline(
                "automatic-speech-recognition",
                model=loader.from_pretrained(**location).float(),
                tokenizer=transformers.AutoTokenizer.from_pretrained(**location),
                feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(**location),
                device=lmkit.default_device(cpu),
            )
        self.rate: int = self._pipeline.feature_extractor.sampling_rate

    def words(self, wave: np.ndarray) -> list[Word]:
        """Return the words of a waveform that has `self.rate` samples a second."""
        chunking = {"chunk_length_s": _CHUNK_SECONDS, "stride_length_s": _CONTEXT_SECONDS}
        with lmkit.quiet_transformers(self._source), computing_in(self._precision, self._pipeline.device):
            heard = self._pipeline(wave, return_timestamps="word", **(chunking if self._is_ctc else {"num_beams": 1}))
        seconds, margin = len(wave) / self.rate, _MARGIN if self._is_ctc else 0.0
        words = []
        for chunk in heard["chunks"]:
            start, end = chunk["timestamp"]
            end = seconds if end is None else end  # Whisper gives no end to a word that the recording cuts off
            text = chunk["text"].lower() if self._is_ctc and heard["text"].isupper() else chunk["text"]
            if text.strip():
                start, end = np.clip([start - margin, end + margin], 0, seconds).round(3).tolist()
                words.append(Word(text.strip(), start, end))
        return words
