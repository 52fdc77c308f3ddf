"""Grouping runs that differ only in their seeds, and naming each group by the options that tell it from the others."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmkit.api.sweeps.runs import LoggedRun

SEEDS = ("seed", "few_shot_seed")
# These options say where a run's output goes, or how it is started. They do not change what it learns.
_WITHOUT_EFFECT = {
    "common": "user_dir log_format no_progress_bar log_interval log_interval_fraction log_file tensorboard_logdir "
    "wandb_project profile",
    "dataset": "num_workers data_buffer_size",
    "distributed_training": "distributed_port heartbeat_timeout",
    "checkpoint": "save_dir save_interval_minutes keep_interval_updates keep_interval_updates_pattern keep_last_epochs "
    "keep_best_checkpoints no_save no_epoch_checkpoints no_last_checkpoints no_save_optimizer_state",
}
_IGNORED = {f"{section}.{name}" for section, names in _WITHOUT_EFFECT.items() for name in names.split()}


@dataclasses.dataclass
class RunGroup:
    """Runs that differ only in their seeds. `setting` has the options in which they differ from the other groups."""

    setting: dict[str, Any]
    runs: list[LoggedRun]

    @property
    def label(self) -> str:
        """The setting as text, such as "lr=0.001, dropout=0.1"."""
        return ", ".join(f"{name}={as_text(value)}" for name, value in self.setting.items())


def as_text(value: Any) -> str:
    """Return an option's value as it would be written in a config file."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def group_runs(runs: Sequence[LoggedRun]) -> list[RunGroup]:
    """Return a group for each setting, sorted by the settings' values.

    Runs are compared by all their options and by their data, so runs of two sweeps in one folder are averaged only
    if they are alike. A job that has not started training joins the runs that its sweep gave the same values.
    """
    by_options: dict[str, list[LoggedRun]] = {}
    for run in runs:
        if run.record:
            by_options.setdefault(json.dumps(_options(run), sort_keys=True), []).append(run)
    alike = list(by_options.values())
    options = [_options(members[0]) for members in alike]
    given = {key for run in runs for key in run.record.get("given", ())}
    swept = {name for run in runs for name in _swept(run)}
    names = _short_names(_telling_keys(options, given, swept))
    groups = [
        RunGroup({name: each.get(key) for key, name in names.items()}, members)
        for each, members in zip(options, alike, strict=True)
    ]
    by_swept = {as_text(_swept(run)): group for group in groups for run in group.runs if run.overrides is not None}
    for run in runs:
        if run.record:
            continue
        setting = {"folder": str(run.folder)} if run.overrides is None else _swept(run)
        if as_text(setting) not in by_swept:
            by_swept[as_text(setting)] = RunGroup(setting, [])
            groups.append(by_swept[as_text(setting)])
        by_swept[as_text(setting)].runs.append(run)
    columns = list(dict.fromkeys(name for group in groups for name in group.setting))
    for group in groups:
        group.setting = {name: group.setting[name] for name in columns if name in group.setting}
    return sorted(groups, key=lambda group: [_sort_key(group.setting.get(name)) for name in columns])


def _options(run: LoggedRun) -> dict[str, Any]:
    """Return what decides a run's results, apart from its seeds, by keys such as "optimization.lr"."""
    options = {}
    for section, values in run.record["config"].items():
        for name, value in values.items():
            if name not in SEEDS and f"{section}.{name}" not in _IGNORED and section != "reporter":
                options[f"{section}.{name}"] = _unwrapped(value)
    return options | {"task.data_checksum": _unwrapped(run.record.get("data_fingerprint", {}).get("data"))}


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value  # as --lr is


def _swept(run: LoggedRun) -> dict[str, Any]:
    """Return the values that a Hydra sweep has given the run, apart from its seeds and its folder."""
    values = {_short_name(key): _unwrapped(value) for key, value in (run.overrides or {}).items()}
    return {name: value for name, value in values.items() if name not in (*SEEDS, "save_dir")}


def _telling_keys(options: Sequence[Mapping[str, Any]], given: set[str], swept: set[str]) -> list[str]:
    """Return the options that name the groups.

    They are those that were swept, and those that the user has set and that differ. An option that differs without
    having been set, as the number of heads does with the width, is added only if it tells more groups apart.
    """

    def distinct(keys: Sequence[str]) -> int:
        return len({as_text([each.get(key) for key in keys]) for each in options})

    keys = list(dict.fromkeys(key for each in options for key in each))
    differing = [key for key in keys if distinct([key]) > 1]
    chosen = [key for key in keys if key in given and (key in differing or _short_name(key) in swept)]
    if not given:  # older versions of lmkit did not record which options were set
        chosen = [key for key in differing if key != "task.data_checksum"]
    for key in differing:
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen


def _short_name(key: str) -> str:
    """Return an option's name without its section: "lr" for "optimization.lr", and "task" for "task._name"."""
    name = key.removesuffix("._name").rpartition(".")[2]
    return "arch" if name == "model" else name


def _short_names(keys: Iterable[str]) -> dict[str, str]:
    """Return the short name of each option, or its whole key if two would get the same name."""
    names = {key: _short_name(key) for key in keys}
    return {key: name if list(names.values()).count(name) == 1 else key for key, name in names.items()}


def _sort_key(value: Any) -> tuple[int, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, as_text(value))
