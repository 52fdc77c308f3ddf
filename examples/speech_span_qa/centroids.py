"""Fitting k-means centroids, and reading them from `.npy` or scikit-learn files without running code in those."""

import io
import lzma
import math
import pickle
import re
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import lmkit

MAX_BYTES = 1 << 29
MAX_UNITS = 60_000
# The classes that a k-means file may name. Each is read as a `PickleStandIn`, and none is imported.
_ALLOWED = re.compile(
    r"sklearn\.cluster\.\w+\.(MiniBatch)?KMeans|(sklearn\.externals\.)?joblib\.numpy_pickle\.NumpyArrayWrapper"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer)|random\.[\w.]+)"
)


class _Reader(pickle._Unpickler):
    """Unpickles a joblib or pickle file safely: k-means and NumPy classes become inert placeholders, others fail.

    It extends the pure Python unpickler, because joblib puts an array's raw bytes between the pickle's instructions.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, raw: bytes, path: Path) -> None:
        self._stream, self._path = io.BytesIO(raw), path
        super().__init__(self._stream)

    def find_class(self, module: str, name: str) -> type:
        if not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise lmkit.UserError(
                f"{self._path} names the Python object {module}.{name}, which is no part of a k-means model and "
                "will not be loaded. Save the centroids with numpy.save."
            )
        return lmkit.PickleStandIn.named(name)

    def _load_build(self) -> None:
        state, built = self.stack.pop(), self.stack[-1]
        if not isinstance(built, lmkit.PickleStandIn):
            raise pickle.UnpicklingError("state for something that has none")
        built.state = state
        if built.name == "NumpyArrayWrapper":
            if state.get("numpy_array_alignment_bytes"):
                self._stream.read(self._stream.read(1)[0])
            raw = self._stream.read(math.prod(state["shape"]) * _dtype(state["dtype"]).itemsize)
            self.stack[-1] = _array(raw, state["dtype"], state["shape"], state["order"])

    dispatch[pickle.BUILD[0]] = _load_build


def _dtype(pickled: lmkit.PickleStandIn) -> np.dtype:
    if not re.fullmatch("[fiub][1248]", pickled.arguments[0]):
        raise ValueError("an array holds something other than numbers")
    return np.dtype(pickled.arguments[0]).newbyteorder(pickled.state[1])


def _array(raw: bytes, dtype: lmkit.PickleStandIn, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(raw, _dtype(dtype)).reshape(shape, order=order)


def _unpickled_centroids(raw: bytes, path: Path) -> np.ndarray:
    """Return the centroids in a pickle, which may be compressed, of a k-means model or an array."""
    if raw.startswith((b"\x78", b"\x1f\x8b")):
        raw = zlib.decompressobj(wbits=47).decompress(raw, MAX_BYTES)
    elif raw.startswith(b"\xfd7zXZ"):
        raw = lzma.LZMADecompressor().decompress(raw, MAX_BYTES)
    found = _Reader(raw, path).load()
    found = (
        found.state["cluster_centers_"] if isinstance(found, lmkit.PickleStandIn) and "KMeans" in found.name else found
    )
    if isinstance(found, np.ndarray):
        return found
    if found.name == "_frombuffer":
        return _array(*found.arguments)
    _, shape, dtype, is_fortran, content = found.state
    return _array(content, dtype, shape, "F" if is_fortran else "C")


def read_centroids(path: Path) -> np.ndarray:
    """Return the k-means centroids, [clusters, width], in a .npy file or a pickled scikit-learn model."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise lmkit.UserError(f"--centroids {path} does not exist, or is over the limit of {MAX_BYTES:,} bytes.")
    raw = path.read_bytes()
    try:
        found = np.load(path, "r") if raw.startswith(b"\x93NUMPY") else _unpickled_centroids(raw, path)
        centroids = np.array(found, np.float32, order="C")
    except lmkit.UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise lmkit.UserError(f"{path} is damaged, or is neither a .npy file nor a k-means model ({error}).") from None
    if centroids.ndim != 2 or not 2 <= len(centroids) <= MAX_UNITS or not np.isfinite(centroids).all():
        raise lmkit.UserError(
            f"{path} has the shape {list(centroids.shape)}. Centroids are 2 to {MAX_UNITS:,} rows of finite numbers."
        )
    return centroids


def fit_centroids(features: np.ndarray, units: int, seed: int) -> np.ndarray:
    """Return `units` k-means centroids, [units, width], of features of shape [frames, width]."""
    if len(features) < units:
        raise lmkit.UserError(f"The training audio has {len(features):,} frames, too few for --units {units}.")
    cluster = lmkit.import_extra("sklearn.cluster", "speech", "Fitting centroids")
    fitted = cluster.MiniBatchKMeans(
        units, batch_size=10_000, n_init=3, random_state=seed % 2**32, compute_labels=False
    )
    return np.asarray(fitted.fit(features).cluster_centers_, np.float32)


def nearest(features: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the number of the nearest centroid for each row of `features`, which is [frames, width]."""
    exact = centroids.astype(np.float64)
    return np.asarray(((exact**2).sum(1) - 2 * features @ exact.T).argmin(1))
