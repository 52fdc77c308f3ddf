"""Model transforms: functions that change a built model in place, whatever its task."""

from typing import Any

from lmkit.registry import register_model_transform


@register_model_transform("none")
def leave_unchanged(cfg: Any, model: Any) -> None:
    """Change nothing. `--model-transform none` turns off the transform that a checkpoint was trained with."""
