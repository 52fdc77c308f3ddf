"""From recordings to units. What has been computed is kept on disk, so that an interrupted run goes on."""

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
from .speech_encoder import SpeechEncoder
from .timing import FRAME_SECONDS, Units

SETTINGS, CENTROIDS = "units.json", "centroids.npy"  # assets


@dataclasses.dataclass
class UnitRecipe:
    """What turns audio into the units of some data. It travels with the data into checkpoints."""

    encoder: str | None = None
    layer: int | None = None
    chunk_seconds: float = 20.0
    frame_seconds: float = FRAME_SECONDS
    centroids: np.ndarray | None = None

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> "UnitRecipe":
        centroids = np.load(io.BytesIO(assets[CENTROIDS])) if CENTROIDS in assets else None
        return cls(**json.loads(assets.get(SETTINGS, b"{}")), centroids=centroids)

    def assets(self) -> dict[str, bytes]:
        settings = {SETTINGS: json.dumps({k: v for k, v in vars(self).items() if k != "centroids"}).encode()}
        return settings if self.centroids is None else settings | {CENTROIDS: _npy(self.centroids)}

    def contradicts(self, other: "UnitRecipe") -> bool:
        """An encoder may have moved to another path, but other centroids or another layer are other units."""
        both = [(a, b) for a, b in ((self.centroids, other.centroids), (self.layer, other.layer))]
        return any(a is not None and b is not None and not np.array_equal(a, b) for a, b in both)


@dataclasses.dataclass(frozen=True)
class Recording:
    paths: tuple[Path, ...] = dataclasses.field(compare=False)
    lengths: tuple[float, ...] = dataclasses.field(compare=False)  # of each segment, in seconds
    digest: str  # of the content, so that a copy is the same recording

    @property
    def seconds(self) -> float:
        return sum(self.lengths)


class Extractor:
    def __init__(self, recipe: UnitRecipe, cache: Path) -> None:
        """Completes the recipe."""
        assert recipe.encoder is not None
        self._encoder = encoder = SpeechEncoder(recipe.encoder, recipe.layer, recipe.chunk_seconds)
        recipe.encoder, recipe.layer, recipe.frame_seconds = encoder.source, encoder.layer, encoder.frame_seconds
        if recipe.centroids is not None and recipe.centroids.shape[1] != encoder.width:
            raise lmkit.UserError(
                f"The centroids are {recipe.centroids.shape[1]} wide, and the features of {encoder.source} "
                f"{encoder.width}. Name the --encoder that they were fitted on, or fit new ones."
            )
        self._recipe, self._cache = recipe, cache

    def fit(self, recordings: Sequence[Recording], units: int, minutes: float, seed: int) -> None:
        """On a random sample of the recordings."""
        order = [recordings[number] for number in lmkit.keys(seed, np.arange(len(recordings))).argsort()]
        sample = order[: int(np.cumsum([each.seconds for each in order]).searchsorted(minutes * 60)) + 1]

        def fitted() -> np.ndarray:
            features = self._each("Encoding a sample", sample, self._features_path, self._whole_features)
            lmkit.notice(f"Fitting {units} centroids on {sum(each.seconds for each in sample) / 60:.1f} minutes.")
            return fit_centroids(np.concatenate([np.load(path) for path in features]), units, seed)

        self._recipe.centroids = np.load(_kept(self._path(units, seed, [each.digest for each in sample]), fitted))

    def extract(self, recordings: Sequence[Recording]) -> Callable[[Recording], Units]:
        centroids = self._recipe.centroids
        assert centroids is not None
        version = hashlib.sha256(centroids.tobytes()).hexdigest()

        def path_of(recording: Recording) -> Path:
            return self._path(version, recording.digest)

        def labels(recording: Recording) -> np.ndarray:
            sampled = self._features_path(recording)
            chunks = [np.load(sampled)] if sampled.exists() else self._encoder.features(self._wave(recording))
            return np.concatenate([nearest(chunk, centroids) for chunk in chunks]).astype(np.int32)

        self._each("Extracting units", recordings, path_of, labels)
        return lambda recording: Units.of_frames(np.load(path_of(recording)))

    def _each(
        self,
        title: str,
        recordings: Sequence[Recording],
        path_of: Callable[[Recording], Path],
        compute: Callable[[Recording], np.ndarray],
    ) -> list[Path]:
        left = [recording for recording in recordings if not path_of(recording).exists()]
        seconds, done = sum(each.seconds for each in left), len(recordings) - len(left)
        lmkit.notice(
            f"{title}: {len(left):,} recordings, {seconds:,.0f} s{f'; {done:,} were done before' * bool(done)}."
        )
        with lmkit.progress_bar(title, seconds) as advance:
            for recording in left:
                _kept(path_of(recording), lambda: compute(recording))  # noqa: B023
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
        key = json.dumps([recipe.encoder, recipe.layer, recipe.chunk_seconds, what])
        return self._cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"


def _kept(path: Path, compute: Callable[[], np.ndarray]) -> Path:
    if not path.exists():
        content = _npy(compute())
        with lmkit.atomic_write(path) as stream:
            stream.write(content)
    return path


def _npy(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()
