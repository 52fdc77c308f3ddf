"""Finding out whether a plugin's batch may be split, before the trainer does so for lack of memory."""

import math

import numpy as np
import torch

from lmkit.data.loading.loader import MicroBatch
from lmkit.distributed.replicas import Replica
from lmkit.modules import keyed_dropout

_SAMPLES = 4


@torch.no_grad()
def splitting_changes_loss(replica: Replica, micro_batch: MicroBatch) -> bool:
    """Return whether a few of the batch's samples have another summed loss together than in two halves.

    It returns False if that cannot be told: if they run out of memory too, or if the loss is random.
    """
    indices, seed, epoch = micro_batch.request
    if len(indices) < 2:
        return False
    few = indices[:_SAMPLES]

    def total_loss(samples: np.ndarray, torch_seed: int) -> float:
        batch = MicroBatch.of(micro_batch.dataset, (samples, seed, epoch)).batch
        replica.device.seed(torch_seed)  # the trainer seeds torch again before each pass
        with keyed_dropout(seed, 0, samples):
            scores = replica.run(batch)
        return math.nan if scores is None else sum(float(total) for total, _ in scores.losses.values())

    replica.objective.eval()
    try:
        together, again = total_loss(few, 0), total_loss(few, 1)
        apart = sum(total_loss(half, 0) for half in np.array_split(few, 2))
    finally:
        replica.objective.train()
    tolerance = 1e-3 if replica.device.dtype == torch.float32 else 3e-2
    if math.isnan(apart) or not math.isclose(together, again, rel_tol=1e-6):
        return False
    return not math.isclose(together, apart, rel_tol=tolerance, abs_tol=1e-5)
