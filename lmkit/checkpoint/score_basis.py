"""The basis of a validation score: the metric, data and options behind it. Only scores on one basis are compared."""

from collections.abc import Mapping
from typing import Any

from lmkit.config.fields import flag_of

_OPTIONS = {
    "checkpoint": ("best_checkpoint_metric", "maximize_best_checkpoint_metric"),
    "dataset": ("combine_valid_subsets", "fixed_validation_seed", "max_valid_steps"),
}
_ONLY_FOR_TRAINING = ("data", "data_path", "tokenizer", "few_shot", "few_shot_seed")  # options of tasks

ScoreBasis = dict[str, Any]  # the keys are fit for messages, such as "--valid-subset"


def score_basis(config: Mapping[str, Mapping[str, Any]], valid_data: Any) -> ScoreBasis:
    """Return the basis of a run's scores. `valid_data` is the fingerprint of its first validation split, if known."""
    basis = {flag_of(name): config[section].get(name) for section, names in _OPTIONS.items() for name in names}
    basis["--valid-subset"] = str(config["dataset"].get("valid_subset")).partition(",")[0].strip()
    for section in ("task", "criterion"):
        for name, value in config.get(section, {}).items():
            if name not in _ONLY_FOR_TRAINING:
                basis[flag_of(section if name == "_name" else name)] = value
    if valid_data is not None:
        basis["the validation data"] = valid_data
    return basis


def basis_difference(first: ScoreBasis, second: ScoreBasis) -> str | None:
    """Return the first key whose values differ, or None. A key that only one basis has counts as equal."""
    return next((part for part in first if part in second and first[part] != second[part]), None)
