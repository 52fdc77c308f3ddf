"""The optimizer and the schedule with which the `causal_*` and `masked_*` architectures train from scratch.

Rates are multiples of `--lr`, which stays on AdamW's scale and falls with the model's width and depth.
"""

from typing import Any


def _muon(width: int) -> dict[str, Any]:
    return {
        "optimizer._name": "muon",
        "optimizer.muon_momentum": 0.85,
        "optimizer.muon_steps": 3 if width <= 256 else 5,  # a wider matrix has smaller singular values to lift
        "optimizer.weight_decay": 0.1,
    }


def causal_recipe(width: int) -> dict[str, Any]:
    """Return the recipe for a causal model of this hidden size."""
    return _muon(width) | {
        "optimizer.muon_scale": 0.6,
        "optimizer.adam_lr_scale": 3.5,
        "optimizer.adam_betas": (0.6, 0.99),
        "lr_scheduler.warmup_fraction": 0.0,
        "lr_scheduler.decay_fraction": 0.8,
    }


def masked_recipe(width: int) -> dict[str, Any]:
    """Return the recipe for a masked model of this hidden size."""
    return _muon(width) | {
        "optimizer.muon_scale": 0.35,
        "optimizer.adam_lr_scale": 1.7,
        "optimizer.adam_betas": (0.7, 0.99),
        "lr_scheduler.warmup_fraction": 0.02,
        "lr_scheduler.decay_fraction": 0.6,
    }
