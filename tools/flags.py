"""Lists every command's flags, from the dataclasses and the parsers that define them, and writes docs/flags.md."""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lmkit.bundled import EXAMPLES, bundled_plugins
from lmkit.cli import eval_lm, generate, inspect, interactive, main, plugin, predict, preprocess, score, train, validate
from lmkit.config.fields import Option, choices_of, flag_of, options_of
from lmkit.config.flags import CommandLine, purpose_of, shown_default
from lmkit.config.resolve import TRAINING, default_values
from lmkit.config.selection import classes_of, select
from lmkit.config.settings import settings_from
from lmkit.plugins import import_user_dir
from lmkit.registry import ARCHITECTURES, OPTIMIZERS, PIPELINES, REGISTRIES, TASKS, TOKENIZERS, Entry, Registry
from lmkit.tasks.base import Task

_WITHOUT_DATACLASSES = ("convert", "harness", "summarize", "plot", "hydra-train", "plugin new")
_DEFAULT_TASKS = {"encoder": "masked_lm", "decoder": "language_modeling", "encoder_decoder": "translation"}  # by model
_HEAD = """# Flags

This page lists the flags of every command and of the bundled plugins. A flag is also a key of a
[config file](training.md#config-files), and with underscores a keyword of the [Python API](api.md). `--help` shows the
flags and the defaults that apply with your choices:

```
$ lmkit-train --task masked_lm --arch bert_base --help
...
  --encoder-layers N                  the number of transformer layers
                                      (default: 12)
```

The defaults below are those with `--arch {encoder}`, and for decoders with `--arch {decoder}`. A task, an
architecture or an optimizer may [change them](#defaults-that-a-choice-changes). A command that opens a checkpoint takes
the options of the task and the model, and the batch size, from there. A switch `--x` is turned off by `--no-x`.
`make docs` generates this page.
"""


def _command_lines() -> list[CommandLine]:
    made = [preprocess.command_line(Task), predict.command_line()]  # type: ignore[type-abstract]
    return [
        train.LINE,
        validate.LINE,
        eval_lm.LINE,
        generate.LINE,
        interactive.LINE,
        score.LINE,
        inspect.LINE,
        *made,
        plugin.CHECK,
    ]


def owners() -> Iterator[tuple[str, type]]:
    """Yield each command and each built-in part, such as "--task masked_lm", with a dataclass of its options."""
    for line in _command_lines():
        yield from ((line.prog, config) for config in line.command_schema.sections.values())
    for choices in REGISTRIES:
        for name in filter(choices.is_built_in, choices.names()):
            yield from _owners_of(choices, choices[name])


def _owners_of(choices: Registry, entry: Entry) -> Iterator[tuple[str, type]]:
    is_built_in_model = choices is ARCHITECTURES and entry.is_built_in
    yield f"any {entry.target}" if is_built_in_model else f"{choices.flag} {entry.name}", entry.options()
    if choices is TASKS and entry.target.preprocess_config is not Task.preprocess_config:
        yield f"lmkit-preprocess --task {entry.name}", entry.target.preprocess_config


def bundled_parts() -> Iterator[tuple[str, Registry, Entry]]:
    """Import the bundled plugins. Yield each part that they register, after its plugin's name and its registry."""
    for name in bundled_plugins():
        import_user_dir(EXAMPLES / name)
        for choices in (*REGISTRIES, PIPELINES):
            entries = [
                entry for entry in choices.plugin_entries() if Path(entry.source).is_relative_to(EXAMPLES / name)
            ]
            yield from ((name, choices, entry) for entry in entries)


def bundled_owners() -> Iterator[tuple[str, type]]:
    """Yield what `owners` does, for the parts of the bundled plugins. Each name starts with `--user-dir PLUGIN`."""
    for name, choices, entry in bundled_parts():
        yield from ((f"--user-dir {name} {owner}", config) for owner, config in _owners_of(choices, entry))


def help_of(command: str) -> str:
    """Return what a command's `--help` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*command.split(), "--help"])
    return out.getvalue()


def flags() -> set[str]:
    """Return every flag and alias, each as `OWNER FLAG`."""
    found = {
        f"{line.prog} {each.flag}" for line in _command_lines() for each in line.command_schema.components.values()
    }
    for owner, config in (*owners(), *bundled_owners()):
        found |= {f"{owner} {flag_of(name)}" for option in options_of(config).values() for name in option.names}
    for name in _WITHOUT_DATACLASSES:
        # A line that lists options starts with them. Descriptions may mention the flags of other commands.
        listed = " ".join(re.findall(r"^  (-.*?)(?:  |$)", help_of(name), re.MULTILINE))
        found |= {f"lmkit-{name} {flag}" for flag in re.findall(r"--[a-z-]*[a-z]", listed)}
    return found


def flags_without_help() -> list[str]:
    """Return the flags that have no help text, each as `OWNER FLAG`."""
    return [
        f"{owner} {flag_of(name)}"
        for owner, config in (*owners(), *bundled_owners())
        for name, option in options_of(config).items()
        if not option.metadata.get("help")
    ]


def page() -> str:
    """Return the text of docs/flags.md."""
    defaults = _usual_defaults()
    rows = [(owner, _row(option, defaults[config])) for owner, config in owners() for option in _options(config)]
    plugin_rows = [
        (owner, _row(option, {}))
        for owner, config in bundled_owners()
        for option in _options(config)
        if option.is_from_plugin
    ]
    others = ", ".join(f"`lmkit-{name}`" for name in _WITHOUT_DATACLASSES)
    architectures = {model: TASKS[task].defaults({})["arch"] for model, task in _DEFAULT_TASKS.items()}
    optimizer, schedule = TRAINING.default_names["optimizer"], TRAINING.default_names["lr_scheduler"]
    blocks = [
        _HEAD.format(**architectures).strip(),
        "## Choosing the parts of a run",
        "\n".join(["| Flag | Meaning | Built in |", "|---|---|---|", *_choices()]),
        "The task chooses the default architecture and criterion. Unless the architecture "
        f"[has a recipe](training.md#the-recipe), the optimizer is `{optimizer}`. "
        f"The default schedule is `{schedule}`. "
        "`--config FILE` reads options from a YAML or JSON file, and flags win over it.",
        "## Commands",
        *_tables([(owner, row) for owner, row in rows if owner.startswith("lmkit-")]),
        f"{others} have a few flags each, which their `--help` lists.",
        "## Tasks, models, optimizers, schedules and tokenizers",
        *_tables([(owner, row) for owner, row in rows if not owner.startswith("lmkit-")]),
        "## Defaults that a choice changes",
        "\n".join(["| Choice | Its defaults, where they differ from those above |", "|---|---|", *_changes(defaults)]),
        "## Bundled plugins",
        "These come on top of the flags that a plugin's part inherits from a built-in one.",
        *_tables(plugin_rows),
    ]
    return "\n\n".join(blocks) + "\n"


def _choices() -> Iterator[str]:
    """Yield a table row for each flag that chooses a registered part."""
    for choices in (*TRAINING.components.values(), TOKENIZERS):
        names = ", ".join(f"`{name}`" for name in choices.names() if choices.is_built_in(name))
        yield f"| `{choices.flag}` | {purpose_of(choices)} | {names} |"


def _options(config: type) -> list[Option]:
    return list(options_of(config).values())


def _run_defaults(**choices: str) -> dict[type, dict[str, Any]]:
    """Return the default of every option of a training with these choices, by config class."""
    chosen = select(TRAINING, settings_from(choices, "a choice"))
    presets = default_values(TRAINING, chosen, [])
    return {
        config: {option.name: presets.get((section, option.name), option.default) for option in _options(config)}
        for section, config in classes_of(TRAINING, chosen).items()
    }


def _usual_defaults() -> dict[type, dict[str, Any]]:
    """Return the defaults that the tables show, by config class: those of the first usual run that has the class."""
    runs = [{"task": task} for task in (*_DEFAULT_TASKS.values(), *filter(TASKS.is_built_in, TASKS.names()))]
    found = {config: {option.name: option.default for option in _options(config)} for _, config in owners()}
    for choices in reversed(runs):
        found |= _run_defaults(**choices)
    return found


def _changes(usual: Mapping[type, Mapping[str, Any]]) -> Iterator[str]:
    """Yield a table row for each built-in task, optimizer and architecture that changes defaults."""
    for choices in (TASKS, OPTIMIZERS, ARCHITECTURES):
        for name in filter(choices.is_built_in, choices.names()):
            task = _DEFAULT_TASKS[choices[name].target] if choices is ARCHITECTURES else "masked_lm"
            presets = choices[name].defaults({})
            parts = [key for key in ("arch", "criterion", "optimizer", "lr_scheduler") if key in presets]
            changed = [f"{flag_of(key)} {presets[key]}" for key in parts]
            for config, values in _run_defaults(**{"task": task, choices.flag[2:]: name}).items():
                changed += [_typed(config, key, value) for key, value in values.items() if value != usual[config][key]]
            if changed:
                yield f"| `{choices.flag} {name}` | `{' '.join(changed)}` |"


def _typed(config: type, name: str, value: Any) -> str:
    """Return the flag that gives an option this value."""
    if isinstance(value, bool):
        return flag_of(name if value else options_of(config)[name].opposite)
    return f"{flag_of(name)} {shown_default(value)}"


def _tables(rows: list[tuple[str, str]]) -> list[str]:
    """Return a table for each set of owners, with the rows that exactly those have."""
    owners_by_row: dict[str, list[str]] = {}
    for owner, row in dict.fromkeys(rows):
        owners_by_row.setdefault(row, []).append(owner if owner.startswith("any") else f"`{owner}`")
    tables: dict[str, list[str]] = {}
    for row, names in owners_by_row.items():
        tables.setdefault(", ".join(names), []).append(row)
    head = "| Flag | Default | Meaning |\n|---|---|---|\n"
    return [f"**For {title}**\n\n{head}" + "\n".join(own) for title, own in tables.items()]


def _row(option: Option, defaults: Mapping[str, Any]) -> str:
    default = defaults.get(option.name, option.default)
    shown = "on" if default is True else shown_default(default)
    text = option.metadata.get("help", "")
    if any(choice not in text for choice in choices_of(option.type)):
        text += f" (one of {', '.join(choices_of(option.type))})"
    text = re.sub(r"[|*<\\]", r"\\\g<0>", text)
    names = ", ".join(f"`{flag_of(name)}`" for name in option.names)
    return f"| {names} | {f'`{shown}`' if shown else ''} | {text} |"
