"""Which option a name means when both a plugin and lmkit have it.

An option that the first release had shares its name: one flag sets both. A newer built-in option gives way to the
plugin's, and can then be set only as "section.option", in a config file or a Hydra override.
"""

import inspect
from collections.abc import Mapping

from lmkit import released
from lmkit.config.fields import flag_of, options_of
from lmkit.plugins import notice_once
from lmkit.registry import Entry


def plugin_options(classes: Mapping[str, type]) -> dict[str, str]:
    """Map each option name and alias that a plugin declares in `classes` to its config section, such as "task"."""
    return {
        name: section
        for section, config in classes.items()
        for option in options_of(config).values()
        if option.is_from_plugin
        for name in option.names
    }


def plugin_flags(classes: Mapping[str, type]) -> dict[str, str]:
    """Map each flag name that a plugin declares, including the `no_x` form of a switch, to its config section."""
    opposites = {
        option.opposite: section
        for section, config in classes.items()
        for option in options_of(config).values()
        if option.is_from_plugin and option.type is bool
    }
    return opposites | plugin_options(classes)


def newer_names(config: type) -> set[str]:
    """Return the names and aliases of the config's built-in options that the first release did not have."""
    built_in = [option for option in options_of(config).values() if not option.is_from_plugin]
    return {name for option in built_in for name in option.names if not released.had_option(config, name)}


def is_taken_selector(section: str, taken: Mapping[str, str]) -> bool:
    """Return whether a plugin's option overrides a flag that chooses a component, such as --model-transform.

    `section` is the flag's name, and `taken` holds the plugins' option names. Flags of lmkit 0.1.0 are never
    overridden.
    """
    return section in taken and section not in released.SELECTORS


def report_clashes(classes: Mapping[str, type], chosen: Mapping[str, Entry], selectors: Mapping[str, object]) -> None:
    """Print a notice for each built-in flag that a plugin's option of the same name overrides in this run."""
    taken = plugin_flags(classes)
    if not taken:
        return

    def report(name: str, hint: str) -> None:
        section = taken[name]
        plugin = chosen[section].source if section in chosen else inspect.getfile(classes[section])
        notice_once(f"{flag_of(name)} is the plugin's option, from {plugin}, not lmkit's own of that name. {hint}")

    for section in selectors:
        if is_taken_selector(section, taken):
            report(section, f"A config file sets lmkit's as {section}._name.")
    for section, config in classes.items():
        for name in sorted(newer_names(config) & taken.keys()):
            report(name, f"A config file sets lmkit's as {section}.{name}.")
        for option in options_of(config).values():
            if option.hides_built_in:
                report(option.name, "A plugin that only means to change lmkit's default should use `defaults=`.")
