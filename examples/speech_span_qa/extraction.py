"""Turning recordings into speech units. Results are cached on disk, so that an interrupted run can resume."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lmkit

from .audio import read_recording
from .centroids import fit_centroids, nearest
from .speech_encoder import Precision, SpeechEncoder
from .timing import FRAME_SECONDS, Units

SETTINGS, CENTROIDS = "units.json", "centroids.npy"  # the names of the recipe's assets


@dataclasses.dataclass
class UnitRecipe:
    """How audio becomes discrete tokens ("units"): a speech encoder, one of its layers, and k-means centroids.

    Data folders and checkpoints store it.
    """

    encoder: str | None = None
    layer: int | None = None
    chunk_seconds: float = 20.0
    frame_seconds: float = FRAME_SECONDS
    centroids: np.ndarray | None = None

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> "UnitRecipe":
        """Read the settings that turn audio into tokens from `assets`, the files of a data folder or a checkpoint."""
        centroids = np.load(io.BytesIO(assets[CENTROIDS])) if CENTROIDS in assets else None
        return cls(**json.loads(assets.get(SETTINGS, b"{}")), centroids=centroids)

    def assets(self) -> dict[str, bytes]:
        """Return the contents, by file name, of units.json (the encoder's settings) and of centroids.npy if fitted."""
        settings = {SETTINGS: json.dumps({k: v for k, v in vars(self).items() if k != "centroids"}).encode()}
        return settings if self.centroids is None else settings | {CENTROIDS: _npy(self.centroids)}

    def contradicts(self, other: "UnitRecipe") -> bool:
        """Return whether the two would tokenize audio with different k-means centroids or encoder layers.

        A value that either leaves unset is not compared, and neither is the encoder's path.
        """
        both = [(self.centroids, other.centroids), (self.layer, other.layer)]
        return any(a is not None and b is not None and not np.array_equal(a, b) for a, b in both)


@dataclasses.dataclass(frozen=True)
class Recording:
    """A question's or a passage's audio, which may consist of several files."""

    paths: tuple[Path, ...] = dataclasses.field(compare=False)
    lengths: tuple[float, ...] = dataclasses.field(compare=False)  # each file's length in seconds
    digest: str  # a hash of the audio, so that a copy counts as the same recording

    @property
    def seconds(self) -> float:
        return sum(self.lengths)


class Extractor:
    """Turns recordings into discrete tokens ("units") with a speech encoder and k-means, cached in the folder `cache`.

    It writes the encoder's layer, its frame length and any centroids that it fits back into `recipe`.
    """

    def __init__(self, recipe: UnitRecipe, cache: Path, precision: Precision = "fp32") -> None:
        assert recipe.encoder is not None
        self._encoder = encoder = SpeechEncoder(recipe.encoder, recipe.layer, recipe.chunk_seconds, precision)
        recipe.encoder, recipe.layer, recipe.frame_seconds = encoder.source, encoder.layer, encoder.frame_seconds
        if recipe.centroids is not None and recipe.centroids.shape[1] != encoder.width:
            raise lmkit.UserError(
                f"The centroids are {recipe.centroids.shape[1]} wide, and the features of {encoder.source} "
                f"{encoder.width}. Name the --encoder that they were fitted on, or fit new ones."
            )
        self._recipe, self._cache, self._precision = recipe, cache, precision

    def fit(self, recordings: Sequence[Recording], units: int, minutes: float, seed: int) -> None:
        """Fit `units` k-means centroids to the encoder's features of about `minutes` of random recordings.

        The centroids are stored in the `UnitRecipe` that this extractor was given.
        """
        order = [recordings[number] for number in lmkit.keys(seed, np.arange(len(recordings))).argsort()]
        sample = order[: int(np.cumsum([each.seconds for each in order]).searchsorted(minutes * 60)) + 1]

        def fitted() -> np.ndarray:
            features = self._compute_each("Encoding a sample", sample, self._features_path, self._whole_features)
            lmkit.notice(f"Fitting {units} centroids on {sum(each.seconds for each in sample) / 60:.1f} minutes.")
            return fit_centroids(np.concatenate([np.load(path) for path in features]), units, seed)

        self._recipe.centroids = np.load(_cached(self._path(units, seed, [each.digest for each in sample]), fitted))

    def extract(self, recordings: Sequence[Recording]) -> Callable[[Recording], Units]:
        """Turn all recordings into speech tokens, cached on disk. Return a function that loads one recording's."""
        centroids = self._recipe.centroids
        assert centroids is not None
        version = hashlib.sha256(centroids.tobytes()).hexdigest()

        def path_of(recording: Recording) -> Path:
            return self._path(version, recording.digest)

        def labels(recording: Recording) -> np.ndarray:
            sampled = self._features_path(recording)
            chunks = [np.load(sampled)] if sampled.exists() else self._encoder.features(self._wave(recording))
            return np.concatenate([nearest(chunk, centroids) for chunk in chunks]).astype(np.int32)

        self._compute_each("Extracting units", recordings, path_of, labels)
        return lambda recording: Units.of_frames(np.load(path_of(recording)))

    def _compute_each(
        self,
        title: str,
        recordings: Sequence[Recording],
        path_of: Callable[[Recording], Path],
        compute: Callable[[Recording], np.ndarray],
    ) -> list[Path]:
        """Compute and cache an array for each recording that has none yet. Return the paths of all the arrays."""
        left = [recording for recording in recordings if not path_of(recording).exists()]
        seconds, done = sum(each.seconds for each in left), len(recordings) - len(left)
        resumed = f"; {done:,} were done before" if done else ""
        lmkit.notice(f"{title}: {len(left):,} recordings, {seconds:,.0f} s{resumed}.")
        with lmkit.progress_bar(title, seconds) as advance:
            for recording in left:
                _cached(path_of(recording), lambda: compute(recording))  # noqa: B023
                advance(recording.seconds)
        return list(map(path_of, recordings))

    def _wave(self, recording: Recording) -> np.ndarray:
        return read_recording(recording.paths, self._encoder.rate)[0]

    def _whole_features(self, recording: Recording) -> np.ndarray:
        return np.concatenate(list(self._encoder.features(self._wave(recording))))

    def _features_path(self, recording: Recording) -> Path:
        return self._path("features", recording.digest)

    def _path(self, *what: Any) -> Path:
        recipe = self._recipe
        key = json.dumps([recipe.encoder, recipe.layer, recipe.chunk_seconds, self._precision, what])
        return self._cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"


def _cached(path: Path, compute: Callable[[], np.ndarray]) -> Path:
    """Save the result of `compute` at `path`, unless that file exists, and return the path."""
    if not path.exists():
        content = _npy(compute())
        with lmkit.atomic_write(path) as stream:
            stream.write(content)
    return path


def _npy(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()
