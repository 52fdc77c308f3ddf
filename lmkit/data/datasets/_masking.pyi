import numpy as np

class RowMasker:
    def __init__(
        self,
        mask_id: int,
        mask_prob: float,
        keep_prob: float,
        random_prob: float,
        span: int,
        span_stdev: float,
        max_ngram: int,
        cumulative_weights: np.ndarray,
    ) -> None: ...
    def mask(
        self,
        tokens: np.ndarray,
        targets: np.ndarray,
        eligible: np.ndarray,
        continues: np.ndarray,
        key: int,
        at_least_one: bool,
    ) -> None: ...
