"""The record of a LoRA run's adapters, and merging them into the weights of its checkpoints."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Self

from torch import Tensor

from lmkit.checkpoint.format import Checkpoint, DamagedCheckpoint
from lmkit.modules.deferred import Deferred, deferring
from lmkit.modules.lora import BASE, LORA_A, LORA_B, ROWS, Parts, with_adapter, with_rows

LORA_RECORD = "lmkit_lora.json"  # the asset that holds `Adapters`


@dataclasses.dataclass
class Adapters:
    """What a LoRA run trains. Weights go by the names that they have without LoRA.

    Attributes:
        rank: The rank of each adapter.
        alpha: An adapter's output is multiplied by `alpha / rank`.
        matrices: The parts of each weight that has adapters.
        whole: The weights that train in full, such as those of a new head.
        by_token: The weights that have a row for each token, if there are new tokens.
        new_ids: The first id of the new tokens, whose rows train, and the id after the last.
    """

    rank: int
    alpha: float
    matrices: dict[str, Parts]
    whole: list[str]
    by_token: list[str]
    new_ids: tuple[int, int]

    @property
    def scale(self) -> float:
        """The factor on each adapter's output."""
        return self.alpha / self.rank

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> Self | None:
        """Return the record among a checkpoint's small files, or None if the checkpoint has no adapters."""
        return cls(**json.loads(assets[LORA_RECORD])) if LORA_RECORD in assets else None

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint of an ordinary model that computes the same. One without adapters is returned as it is."""
    is_lazy = any(isinstance(weight, Deferred) for weight in checkpoint.model.values())  # its shards are read later
    try:
        if not (adapters := Adapters.of(checkpoint.assets)):
            return checkpoint
        with deferring() if is_lazy else contextlib.nullcontext():
            weights = _merged_weights(checkpoint.model, adapters)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{checkpoint.source} is incomplete ({error!r}). Use an unedited copy.") from None
    assets = {name: content for name, content in checkpoint.assets.items() if name != LORA_RECORD}
    return dataclasses.replace(checkpoint, model=weights, assets=assets, unmerged=checkpoint)


def _merged_weights(saved: Mapping[str, Tensor], adapters: Adapters) -> dict[str, Tensor]:
    weights = dict(saved)
    for name, parts in adapters.matrices.items():
        base, lora_a, lora_b = (weights.pop(name + suffix) for suffix in (BASE, LORA_A, LORA_B))
        weights[name] = with_adapter(base, lora_a, lora_b, parts, adapters.scale)
    for name in adapters.by_token:
        weights[name] = with_rows(weights.pop(name + BASE), weights.pop(name + ROWS), adapters.new_ids[0])
    return weights
