import numpy as np

def index_runs(
    sizes: np.ndarray, documents: np.ndarray, overhead: int, longest: int, short_prob: float, least: int, key: int
) -> tuple[np.ndarray, int]: ...
