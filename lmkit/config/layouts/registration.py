"""`register_config_layout`, through which a plugin declares the layout of another trainer's config files."""

import dataclasses
from collections.abc import Callable, Sequence

from lmkit.config.layouts.config_file import ConfigFile

Reader = Callable[[ConfigFile], None]


@dataclasses.dataclass(frozen=True)
class ConfigLayout:
    """A registered layout. The fields are the arguments of `register_config_layout`, and the decorated function."""

    name: str
    keys: tuple[str, ...]
    training_arguments: str | None
    read: Reader


LAYOUTS: dict[str, ConfigLayout] = {}


def register_config_layout(
    name: str, *, keys: Sequence[str], training_arguments: str | None = None
) -> Callable[[Reader], Reader]:
    """Return a decorator that registers a function `(file: ConfigFile) -> None` to read another trainer's config files.

    `lmkit-train --config` calls it for a file that has any of the `keys`, and prints the flags that it has set.

    Args:
        name: The name of the layout in messages, such as "DUAL".
        keys: Keys or sections that only files in this layout have. Their case does not matter.
        training_arguments: The section that holds Hugging Face's `TrainingArguments`, "" if they are at the top level,
            or None if the layout has none. lmkit reads them before it calls the function.
    """
    if isinstance(keys, str):
        raise TypeError(f'the keys of the layout {name!r} must be a list, as in keys=["{keys}"]')

    def decorate(read: Reader) -> Reader:
        LAYOUTS[name] = ConfigLayout(name, tuple(keys), training_arguments, read)
        return read

    return decorate
