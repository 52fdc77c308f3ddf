"""The keys of `TrainingArguments` that say when a run validates, saves and logs."""

import os
from typing import Any

from lmkit.config.layouts.config_file import ConfigFile

# A user who sets one of these options wants validation, whatever the file says.
_VALIDATING = (
    "validate_interval", "validate_interval_updates", "validate_interval_fraction", "valid_subset", "patience",
    "best_checkpoint_metric", "eval_bleu", "eval_rouge",
)  # fmt: skip
_METRICS = {"perplexity": "ppl", "matthews_correlation": "mcc", "spearmanr": "spearman", "exact": "exact_match"}
_DEFAULT_STEPS = 500


def read_validation(file: ConfigFile) -> None:
    """Set when the run validates, and which metric chooses the best checkpoint."""
    key = "evaluation_strategy" if file.get("evaluation_strategy") else "eval_strategy"
    strategy = _strategy(file, key, "steps" if file.get("evaluate_during_training", bool) else "no")
    at_the_end = file.get("do_eval", bool)
    if strategy == "no" and not at_the_end:
        file.set("disable_validation", True, key, unless=_VALIDATING)
        return
    file.set("validate_interval", 1 if strategy == "epoch" else 0, key)
    if strategy == "steps":
        steps_key = "eval_steps" if file.get("eval_steps", float) else "logging_steps"
        _set_interval(file, steps_key, "validate_interval_updates", "validate_interval_fraction")
        file.set("validate_after_updates", file.get("eval_delay", int) or None, "eval_delay")

    if file.get("load_best_model_at_end", bool):
        file.ignore("load_best_model_at_end", "the best model is always kept, as checkpoint_best.pt")
        file.set("best_checkpoint_metric", "loss")
    if metric := file.get("metric_for_best_model"):
        metric = metric.removeprefix("eval_")
        file.set("best_checkpoint_metric", _METRICS.get(metric, metric), "metric_for_best_model")
        maximize = file.get("greater_is_better", bool, not metric.endswith("loss"))
        file.set("maximize_best_checkpoint_metric", maximize, "greater_is_better", unless=["best_checkpoint_metric"])


def read_saving(file: ConfigFile) -> None:
    """Set which checkpoints are written and kept. lmkit writes the last and the best one under any strategy."""
    strategy = _strategy(file, "save_strategy", "steps", "best")
    if strategy == "epoch":
        file.set("keep_last_epochs", _kept(file), "save_total_limit")
    else:
        file.set("no_epoch_checkpoints", True, "save_strategy", unless=["save_interval", "keep_last_epochs"])
    if strategy == "steps":
        _set_interval(file, "save_steps", "save_interval_updates", "save_interval_fraction")
        if _kept(file) > 0:
            file.set("keep_interval_updates", _kept(file), "save_total_limit")

    resume = file.get("resume_from_checkpoint", str, "false").lower()
    if resume not in ("true", "false"):
        cure = "To resume a run of lmkit, remove the key. To start from that model's weights, use model_name_or_path."
        file.refuse("resume_from_checkpoint", f"lmkit cannot restore the state of transformers' Trainer. {cure}")
    file.ignore("resume_from_checkpoint", "lmkit never overwrites a run, and the same command resumes it exactly")


def read_logging(file: ConfigFile) -> None:
    """Set how often the run logs, and where to."""
    if _strategy(file, "logging_strategy", "steps") == "steps":
        _set_interval(file, "logging_steps", "log_interval", "log_interval_fraction")
    else:
        file.ignore("logging_strategy", "lmkit logs every --log-interval updates")

    services = {name.strip().lower() for each in file.get("report_to", list[str], []) for name in each.split(",")}
    if "tensorboard" in services:
        file.set("tensorboard_logdir", file.get("logging_dir", str, "${checkpoint.save_dir}/runs"), "report_to")
    if "wandb" in services:
        file.set("wandb_project", os.environ.get("WANDB_PROJECT", "huggingface"), "report_to")
    if others := sorted(services - {"tensorboard", "wandb", "none"}):
        file.ignore("report_to", f"lmkit reports only to tensorboard and wandb by name, not to {' or '.join(others)}")


def _strategy(file: ConfigFile, key: str, default: str, *more: str) -> str:
    """Return "no", "steps", "epoch" or one of `more`. A tool that reads YAML 1.1 may have turned `no` into false."""
    strategy: str = file.get(key, str, default).strip().lower().rpartition("strategy.")[2]  # IntervalStrategy.NO
    choices = ("no", "steps", "epoch", *more)
    if strategy not in (*choices, "false"):
        file.refuse(key, f"It is {strategy!r}, but must be one of {', '.join(choices)}.")
    return "no" if strategy == "false" else strategy


def _set_interval(file: ConfigFile, key: str, in_updates: str, as_fraction: str) -> None:
    """Set the option `in_updates`, or `as_fraction` if the key's value is below 1 and so a share of the whole run."""
    steps: Any = file.get(key, float, _DEFAULT_STEPS)
    if 0 < steps < 1:
        file.set(as_fraction, steps, key, unless=[in_updates])
    else:
        file.set(in_updates, steps, key)


def _kept(file: ConfigFile) -> int:
    """Return how many checkpoints are kept, or -1 for all."""
    limit: int = file.get("save_total_limit", int, 0)
    return limit if limit > 0 else -1
