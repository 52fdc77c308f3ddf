"""`--clip`: cutting predicted answers out of their recordings."""

import re
from collections.abc import Sequence
from pathlib import Path

import lmkit

from .audio import SUFFIXES, is_clip, read_recording, write_clip


def clip_paths(clip: str, ids: Sequence[str]) -> list[Path]:
    """Return the file to write each question's answer to. In a folder, it is named by its number and its id."""
    target = Path(clip).expanduser()
    if target.suffix.lower() in SUFFIXES:
        if len(ids) > 1:
            raise lmkit.UserError(f"There are {len(ids):,} answers, and --clip {target} is one file. Name a folder.")
        return [target]
    names = (re.sub(r"[^\w-]+", "_", name)[:50] for name in ids)
    paths = [target / f"{number}-{name}.wav" for number, name in enumerate(names)]
    if taken := [path for path in paths if path.exists() and not is_clip(path)]:
        raise lmkit.UserError(
            f"{taken[0]} is in the way, and is no clip of lmkit's. Move it, or choose another --clip."
        )
    return paths


def write_answer(path: Path, passage: Sequence[Path], start: float, end: float) -> None:
    """Write the stretch from `start` to `end`, in seconds, of the recording that consists of the files `passage`."""
    wave, rate = read_recording(passage)
    write_clip(path, wave[round(start * rate) : round(end * rate)], rate)
