"""Hugging Face's learning-rate schedules, as the options with which lmkit's schedules give the same rates."""

from typing import Any

from lmkit.config.layouts.config_file import ConfigFile
from lmkit.config.layouts.keys import RENAMED

_TYPE, _KWARGS = "lr_scheduler_type", "lr_scheduler_kwargs"
# Each type's schedule in lmkit, and the options that make the two equal.
_SCHEDULES: dict[str, tuple[str, dict[str, float]]] = {
    "linear": ("polynomial_decay", {}),
    "polynomial": ("polynomial_decay", {"end_learning_rate": 1e-7}),
    "cosine": ("cosine", {"lr_shrink": 0.0}),
    "cosine_with_min_lr": ("cosine", {"warmup_init_lr": 0.0, "lr_shrink": 0.0}),
    "cosine_with_restarts": ("cosine", {"lr_shrink": 1.0}),
    "constant": ("fixed", {}),
    "constant_with_warmup": ("fixed", {"warmup_init_lr": 0.0}),
    "inverse_sqrt": ("inverse_sqrt", {}),
}
# The entries of `lr_scheduler_kwargs` that each type takes, with lmkit's options for them.
_ARGUMENTS = {
    "polynomial": {"lr_end": "end_learning_rate", "power": "power"},
    "cosine_with_min_lr": {"min_lr": "min_lr", "min_lr_rate": "min_lr"},
    "cosine_with_restarts": {"num_cycles": "lr_periods"},
    "inverse_sqrt": {"timescale": "timescale"},
}
_DEFAULT_TIMESCALE = 10_000  # of transformers' inverse_sqrt without a warm-up


def read_schedule(file: ConfigFile) -> None:
    """Set the schedule and its warm-up. If the user gives `--lr-scheduler`, only the file's warm-up remains."""
    kind = file.get(_TYPE, str, "linear").lower().removeprefix("schedulertype.")
    if kind not in _SCHEDULES:
        cure = f"Choose one of {', '.join(_SCHEDULES)}, or give --lr-scheduler."
        file.refuse(_TYPE, f"lmkit has no schedule that equals {kind!r}. {cure}", unless="lr_scheduler")
        _read_warmup(file)
        return
    schedule, options = _SCHEDULES[kind]
    file.set("lr_scheduler", schedule, _TYPE)
    # transformers' constant schedule ignores a warm-up.
    has_warmup = kind != "constant" and _read_warmup(file)
    if not has_warmup:
        options = options | {"warmup_updates": 0}
        if kind == "inverse_sqrt":
            options["timescale"] = _DEFAULT_TIMESCALE
    for option, value in options.items():
        file.set(option, value, unless=["lr_scheduler"])
    _read_arguments(file, kind)


def _read_warmup(file: ConfigFile) -> bool:
    """Set the warm-up, and return whether there is one. Since transformers 5, `warmup_steps` below 1 is a ratio."""
    key = "warmup_steps" if file.get("warmup_steps", float) else "warmup_ratio"
    amount = file.get(key, float)
    if not amount:
        return False
    if key == "warmup_steps" and amount >= 1:
        file.set("warmup_updates", int(amount), key, unless=["warmup_ratio", "warmup_fraction"])
    else:
        file.set("warmup_ratio", amount, key, unless=["warmup_updates", "warmup_fraction"])
    return True


def _read_arguments(file: ConfigFile, kind: str) -> None:
    """Set the options that `lr_scheduler_kwargs` holds, as a section or as a text of JSON."""
    arguments: dict[str, Any] = file.get(_KWARGS, dict, {})
    known = _ARGUMENTS.get(kind, {})
    if kind == "cosine_with_min_lr" and len(arguments.keys() & known) != 1:
        file.refuse(_TYPE, f"{kind} needs either min_lr or min_lr_rate in {_KWARGS}.", unless="lr_scheduler")
    for name, value in arguments.items():
        if name == "num_cycles" and kind in ("cosine", "cosine_with_min_lr") and str(value) == "0.5":
            continue  # the default, which is half a cosine
        if name not in known:
            takes = " and ".join(known) or "no arguments"
            file.refuse(_KWARGS, f"In lmkit, {kind} takes {takes}. Remove {name}.", unless="lr_scheduler")
            return
        if name == "min_lr_rate":
            try:
                value = float(value) * file.get("learning_rate", float, RENAMED["learning_rate"].default)
            except (TypeError, ValueError):
                file.refuse(_KWARGS, "Its min_lr_rate must be a number.")
        file.set(known[name], value, _KWARGS, unless=["lr_scheduler"])
