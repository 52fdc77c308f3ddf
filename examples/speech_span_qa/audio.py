"""Reading recordings of any format, rate and number of channels."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lmkit

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")
SHORTEST, LONGEST = 0.1, 7200.0  # seconds of a file
_MOST_SAMPLES = 1 << 30
_CLIP_COMMENT = "An answer, cut by lmkit"
_SILENCE = 1e-4  # of the full scale; three steps of 16 bits
_STREAMED = 0x7FFF0000  # a program that writes into a pipe cannot know the size, and claims about this or more


class BadAudio(lmkit.UserError):
    def __init__(self, kind: str, path: Path, detail: str = "") -> None:
        self.kind, self.where = kind, f"{path}{f' ({detail})' if detail else ''}"
        super().__init__(f"{self.where}: {kind}.")


def _speech_library(name: str) -> Any:
    return lmkit.import_extra(name, "speech", "Reading audio")


def read_file(path: Path) -> tuple[np.ndarray, int]:
    """One channel, with its rate."""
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
            # An MP3 file without a header of its length has only an estimate.
            is_cut = len(channels) < claimed * (0.9 if stream.format == "MP3" else 1)
    except soundfile.SoundFileError as error:
        raise BadAudio("damaged audio", path, str(error).rpartition(": ")[2].strip(".")) from None
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if is_cut or (sizes and int(sizes[2]) < int(sizes[1]) < _STREAMED) or not np.isfinite(channels).all():
        raise BadAudio("damaged audio", path, "it is cut short, or holds values that are no numbers")
    if len(channels) < SHORTEST * rate:
        raise BadAudio(f"audio shorter than {SHORTEST} s", path)
    wave, swings = channels.mean(1), np.ptp(channels, axis=0)
    if np.ptp(wave) < swings.max() / 10:  # channels of opposite phase cancel
        wave = channels[:, swings.argmax()]
    if np.ptp(wave) < 2 * _SILENCE:
        raise BadAudio("silent audio", path)
    return wave, int(rate)


def read_recording(paths: Sequence[Path], rate: int | None = None) -> tuple[np.ndarray, int]:
    """The segments end to end, at `rate` or else at that of the first."""
    waves = []
    for wave, own in map(read_file, paths):
        rate = rate or own
        waves.append(wave if own == rate else _speech_library("soxr").resample(wave, own, rate))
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
