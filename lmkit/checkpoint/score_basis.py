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
    """Return what a run's validation scores depend on: the metric, the data, and the task's and criterion's options.

    Scores are compared only if these agree. `valid_data` is the fingerprint of the first validation split, if known.
    """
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
    """Return the name of a setting that makes two validation scores incomparable, such as "--valid-subset", or None.

    A setting that only one of the two has is ignored.
    """
    return next((part for part in first if part in second and first[part] != second[part]), None)
