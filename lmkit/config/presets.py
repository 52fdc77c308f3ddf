"""The `defaults` that a registered part sets for other options of the run."""

from collections.abc import Mapping
from typing import Any

from lmkit.config.fields import as_python
from lmkit.config.schema import SECTIONS
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.registry import ARCHITECTURES, Entry

# Under this key, an architecture's defaults may have a recipe: an optimizer for training from scratch, and the settings
# that were tuned for it. They apply only if the run has that optimizer, and any other default wins over them.
RECIPE = "_recipe"


def preset_settings(entry: Entry, given: Mapping[str, Any]) -> list[Setting]:
    """Return the option values in the `defaults=` with which a task, architecture or other component was registered.

    `given` holds the user's values for that component's options, on which its defaults may depend.
    """
    defaults = entry.defaults(given)
    if not isinstance(defaults, Mapping):
        raise UserError(
            f"{entry.source}: the function of {entry.name} returns {type(defaults).__name__}. "
            'It must return a dict of defaults, such as {"encoder_layers": 2}.'
        )
    return _as_settings(entry, {key: value for key, value in defaults.items() if key != RECIPE})


def recipe_settings(architecture: Entry, given: Mapping[str, Any]) -> list[Setting]:
    """Return the settings of an architecture's `RECIPE`, if it has one. `given` is as in `preset_settings`."""
    return _as_settings(architecture, architecture.defaults(given).get(RECIPE, {}))


def follows_recipe(arch: str | None, optimizer: str | None) -> bool:
    """Return whether the architecture of this name has a `RECIPE`, and the optimizer is the one in it."""
    if arch is None or optimizer is None or arch not in ARCHITECTURES:
        return False
    return last_value(recipe_settings(ARCHITECTURES[arch], {}), "optimizer._name") == optimizer


def _as_settings(entry: Entry, defaults: Mapping[str, Any]) -> list[Setting]:
    flat: dict[str, Any] = {}
    for key, value in defaults.items():
        if key in SECTIONS and isinstance(value, Mapping):  # a whole section, as in a config file
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[str(key)] = value
    return [
        Setting(
            key,
            as_python(value),
            f"{entry.source}: the default {key} of {entry.name}",
            optional="." in key,
            is_preset=True,
            for_built_in=entry.is_built_in,
        )
        for key, value in flat.items()
    ]
