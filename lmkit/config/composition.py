"""Reading Hydra's config groups, overrides and sweeps. Hydra's own logging and change of directory are not used."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmkit.config.fields import plain
from lmkit.config.file import compose_file
from lmkit.config.settings import Setting, settings_from
from lmkit.errors import UserError, suggestion
from lmkit.messages import notice

MAX_JOBS = 10_000


@dataclasses.dataclass(frozen=True)
class SweepJob:
    """One run of a Hydra sweep. A command without a sweep has a single job."""

    settings: list[Setting]
    label: str  # the swept overrides, as "key=value,key=value"
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same, by key


def compose_jobs(folder: Path | None, name: str | None, words: Sequence[str], multirun: bool) -> list[SweepJob]:
    """Return one job for each combination of the swept values.

    Args:
        folder: The folder of YAML files, from `--config-dir`.
        name: The file to start from, from `--config-name`.
        words: The overrides, such as "optimization.lr=1e-3,3e-3".
        multirun: Whether an override may list several values.
    """
    try:
        overrides = OverridesParser.create().parse_overrides(list(words))
    except HydraException as error:
        raise UserError(
            f"{str(error).splitlines()[0]}. An override is section.option=value; quote a value with "
            "brackets or spaces twice, as in \"optimizer.adam_betas='(0.9,0.98)'\"."
        ) from None
    overrides = [override for override in overrides if not _is_about_hydra(override)]
    swept = [override.is_sweep_override() for override in overrides]
    if any(swept) and not multirun:
        line = overrides[swept.index(True)].input_line
        raise UserError(f"{line} gives several values. Add --multirun to run each, or write a list as [a,b].")
    axes = [list(itertools.islice(_values(override), MAX_JOBS + 1)) for override in overrides]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise UserError(f"The sweep is over the limit of {MAX_JOBS:,} jobs. Split it.")
    jobs = []
    for values in itertools.product(*axes):
        pairs = list(zip(overrides, values, strict=True))
        label = ",".join(f"{o.key_or_group}={value}" for o, value in itertools.compress(pairs, swept))
        by_key = {o.key_or_group: plain(value) for o, value in itertools.compress(pairs, swept)}
        jobs.append(SweepJob(_compose(folder, name, pairs), label, by_key))
    return jobs


def _is_about_hydra(override: Override) -> bool:
    if not override.is_hydra_override():
        return False
    if override.key_or_group.startswith(("hydra/launcher", "hydra/sweeper")):
        raise UserError(f"{override.input_line}: Hydra's launchers and sweepers are not supported. Remove it.")
    notice(f"{override.input_line} changes nothing here: output goes to checkpoint.save_dir.")
    return True


def _values(override: Override) -> Iterator[Any]:
    if override.is_interval_sweep():
        raise UserError(f"{override.input_line}: an interval needs a sweeper. List the values, or use range().")
    values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
    return (value.text if isinstance(value, QuotedString) else value for value in values)


def _compose(folder: Path | None, name: str | None, pairs: list[tuple[Override, Any]]) -> list[Setting]:
    """Return the settings of one job.

    Hydra chooses and merges the files. Other overrides are applied here, so that their keys need not be in any file.
    """
    groups, typed, deleted = [], [], set()
    for override, value in pairs:
        key = override.key_or_group
        if override.is_delete():
            deleted.add(key)
        elif folder and _is_group_choice(folder / key, str(value)):
            groups.append(f"{key}={value}")
        else:
            typed += settings_from({key: value}, "the override", interpolate=True)
    composed = _compose_files(folder, name, groups) if folder else []
    for key in sorted(deleted - {name for setting in composed for name in (setting.key, setting.section)}):
        notice(f"~{key} changes nothing: the config files have no such key. Write it as they do, with its section.")
    return [setting for setting in composed if not deleted & {setting.key, setting.section}] + typed


def _is_group_choice(group: Path, value: str) -> bool:
    """Return whether `value` names a YAML file of the config group in the folder `group`."""
    if not group.is_dir() or Path(value).is_absolute():
        return False
    return (group / f"{value.removesuffix('.yaml')}.yaml").is_file()


def _compose_files(folder: Path, name: str | None, groups: list[str]) -> list[Setting]:
    """Return the settings of the config file `name`, merged with the chosen files of the config `groups`."""
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    path = folder / f"{(name or '').removesuffix('.yaml')}.yaml"
    if name and not path.is_file():
        others = [file.stem for file in folder.glob("*.yaml")]
        raise UserError(f"There is no {path}.{suggestion(name, others)} The folder has: {', '.join(others)}.")
    root = compose_file(path) if name else None
    listed = [value for key, value in (root.value if root else []) if key.value == "defaults"]
    in_defaults = {
        key.value.removeprefix("override ").removeprefix("optional ")
        for node in listed
        for item in node.value
        if isinstance(item, yaml.MappingNode)
        for key, _ in item.value
    }
    groups = [group if group.partition("=")[0] in in_defaults else f"+{group}" for group in groups]
    try:
        with warnings.catch_warnings(), hydra.initialize_config_dir(str(folder.resolve()), version_base=None):
            warnings.simplefilter("ignore")  # Hydra warns about its old conventions, which fairseq's files use
            tree: Any = OmegaConf.to_container(hydra.compose(name, groups))
        # fairseq's files open with "# @package _group_", which Hydra 1.3 takes as a key to nest them under.
        nested = tree.pop("_group_", {})
        tree = OmegaConf.to_container(OmegaConf.merge(nested, tree))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot compose {path}: {str(error).partition('Config search path')[0].strip()}") from None
    if tree.pop("hydra", None):
        notice(f"{path}: the hydra section changes nothing here.")
    return settings_from(tree, str(path), interpolate=True)
