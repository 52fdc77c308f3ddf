"""Reading audio files of any format, sample rate and number of channels, and writing clips."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lmkit

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")
SHORTEST, LONGEST = 0.1, 7200.0  # the limits of a file's length, in seconds
_MOST_SAMPLES = 1 << 30
_CLIP_COMMENT = "An answer, cut by lmkit"
_SILENCE = 1e-4  # an amplitude below this share of the full scale is silence
_STREAMED = 0x7FFF0000  # a WAV file written into a pipe claims at least this size, as its real one is unknown


class BadAudio(lmkit.UserError):
    """Raised for an audio file that is missing, damaged, silent, too short or too long."""

    def __init__(self, kind: str, path: Path, detail: str = "") -> None:
        self.kind, self.where = kind, f"{path}{f' ({detail})' if detail else ''}"
        super().__init__(f"{self.where}: {kind}.")


def _speech_library(name: str) -> Any:
    return lmkit.import_extra(name, "speech", "Reading audio")


def read_file(path: Path) -> tuple[np.ndarray, int]:
    """Return an audio file's samples, mixed down to one channel, and its sample rate."""
    soundfile = _speech_library("soundfile")
    if not path.is_file():
        raise BadAudio("missing audio", path)
    lmkit.note_input(path)
    try:
        with soundfile.SoundFile(path) as stream:
            rate, claimed, log = stream.samplerate, stream.frames, stream.extra_info
            if claimed > LONGEST * rate or claimed * stream.channels > _MOST_SAMPLES:
                raise BadAudio(f"audio over the limit of {LONGEST:,.0f} s or 2^30 samples; give segments", path)
            channels = stream.read(dtype="float32", always_2d=True)
            # An MP3 file's length may be only an estimate, if no header gives it.
            is_cut = len(channels) < claimed * (0.9 if stream.format == "MP3" else 1)
    except soundfile.SoundFileError as error:
        raise BadAudio("damaged audio", path, str(error).rpartition(": ")[2].strip(".")) from None
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if is_cut or (sizes and int(sizes[2]) < int(sizes[1]) < _STREAMED) or not np.isfinite(channels).all():
        raise BadAudio("damaged audio", path, "it is cut short, or holds values that are no numbers")
    if len(channels) < SHORTEST * rate:
        raise BadAudio(f"audio shorter than {SHORTEST} s", path)
    wave, amplitudes = channels.mean(1), np.ptp(channels, axis=0)
    if np.ptp(wave) < amplitudes.max() / 10:  # channels of opposite phase cancel
        wave = channels[:, amplitudes.argmax()]
    if np.ptp(wave) < 2 * _SILENCE:
        raise BadAudio("silent audio", path)
    return wave, int(rate)


def read_recording(paths: Sequence[Path], rate: int | None = None) -> tuple[np.ndarray, int]:
    """Return the files' samples concatenated, and their sample rate, which is `rate` or else the first file's."""
    waves = []
    for wave, file_rate in map(read_file, paths):
        rate = rate or file_rate
        waves.append(wave if file_rate == rate else _speech_library("soxr").resample(wave, file_rate, rate))
    return np.concatenate(waves), rate or 0


def is_clip(path: Path) -> bool:
    """Return whether `write_clip` wrote a file, which it records in the file's comment."""
    soundfile = _speech_library("soundfile")
    try:
        with soundfile.SoundFile(path) as stream:
            return bool(stream.comment == _CLIP_COMMENT)
    except soundfile.SoundFileError:
        return False


def write_clip(path: Path, wave: np.ndarray, rate: int) -> None:
    """Write samples to an audio file, in the format that its suffix names."""
    soundfile, content = _speech_library("soundfile"), io.BytesIO()
    try:
        with soundfile.SoundFile(content, "w", rate, 1, format=path.suffix[1:]) as clip:
            clip.comment = _CLIP_COMMENT
            clip.write(wave.clip(-1, 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        with lmkit.write_output(path, "--clip") as stream:
            stream.write(content.getvalue())
    except (OSError, soundfile.SoundFileError) as error:
        raise lmkit.UserError(f"Cannot write the clip {path}: {error}") from None
