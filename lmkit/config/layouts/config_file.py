"""`ConfigFile`: another trainer's config file, with the means to turn its keys into lmkit's options."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lmkit.config.fields import Option, flag_of
from lmkit.config.settings import FileValue, Setting, normal_key
from lmkit.errors import UserError
from lmkit.messages import excerpt

_UNSET = (None, "", "None")  # transformers writes "None" in the dicts that it gives to loggers
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Translated(NamedTuple):
    """One of lmkit's options that a key stands for, and the user's other options that would displace it."""

    setting: Setting
    unless: tuple[str, ...]


@dataclasses.dataclass
class Reading:
    """A config file, and what a layout has made of it so far. Keys are dotted paths, as `normal_key` spells them."""

    path: Path
    values: Mapping[str, FileValue]
    chosen: Collection[str]  # the options that the user has set in lmkit's own terms, as far as they are known
    plugins: Sequence[str]  # the values of --user-dir
    task: str | None  # the value of --task
    asked: set[str] = dataclasses.field(default_factory=set)  # the keys that the layout knows, present or not
    translated: dict[str, Translated] = dataclasses.field(default_factory=dict)  # by the option
    ignored: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the keys as written, by the reason


class ConfigFile:
    """The file of `lmkit-train --config`, as a function of `register_config_layout` receives it.

    A key is named by its path, such as "arch.args.bert_version". An option is named like its flag, with underscores.
    lmkit refuses any key that no method has been called with, unless that key is itself an option of lmkit.

    Args:
        reading: lmkit's record of the file. A plugin does not create a `ConfigFile` itself.
        section: The section in which keys are looked up, or "" for the whole file.
    """

    def __init__(self, reading: Reading, section: str = "") -> None:
        self._reading = reading
        self._prefix = f"{section}." if section else ""

    def __contains__(self, key: str) -> bool:
        """Return whether the file has this key or section, even as null."""
        return any(is_within(name, self._path_of(key)) for name in self._reading.values)

    def get(self, key: str, kind: Any = str, default: Any = None) -> Any:
        """Return a key's value. If it has the wrong type, raise a `UserError` that names its line.

        Args:
            key: The key.
            kind: The type to read it as, such as `int`, `bool`, `list[int]` or a `Literal`. `dict` reads a section.
            default: What to return if the key is absent, null or empty.
        """
        found, path = self._under(key), self._path_of(key)
        self._reading.asked.add(path)
        if not found:
            return default
        section = {name.removeprefix(f"{path}."): item for name, item in found.items()}
        value = found.get(path, section)
        if isinstance(value, str) and "\0" in value:
            raise UserError(f"{self._origin(key)} has a NUL character. Remove it.")
        try:
            return Option(key, kind, False, None, {}).convert(value)
        except (ValueError, TypeError) as error:
            message = f"{self._origin(key)} is {excerpt(str(value))}, but must be {error}"
            raise UserError(message.rstrip(".") + ".") from None

    def get_model(self, key: str, revision: str | None = None) -> str | None:
        """Return the model or tokenizer that a key names for `from_pretrained`, as a path or `hf:NAME`, or else None.

        Args:
            key: The key.
            revision: The branch or commit, if the name is one on the Hugging Face hub.
        """
        name: str | None = self.get(key)
        if not name or not _HUB_NAME.fullmatch(name) or Path(name).exists() or name.endswith(".pt"):
            return name
        return f"hf:{name}@{revision}" if revision and revision != "main" else f"hf:{name}"

    def set(self, option: str, value: Any, key: str | None = None, unless: Sequence[str] = ()) -> None:
        """Give one of lmkit's options a value. The option's own flag wins over it, and so does a later call.

        Args:
            option: The option, such as "batch_size" or "task".
            value: The value. With None, nothing is set.
            key: The key that the value comes from, for error messages. If the file lacks it, the value is the layout's
                default, which is skipped in a run that has no such option.
            unless: Other options that displace this value if the user sets them.
        """
        if value is None:
            return
        is_default = key is None or not self._under(key)
        origin = f"{self._reading.path}: the default of {key or option}" if is_default else self._origin(str(key))
        setting = Setting(option, value, origin, optional=is_default, interpolate=True, is_translated=True)
        self._reading.translated[setting.key] = Translated(setting, tuple(unless))

    def ignore(self, key: str, reason: str) -> None:
        """Accept a key that has no effect in lmkit. If the file has it, the run prints a notice.

        Args:
            key: The key, or a whole section.
            reason: Why it has no effect, such as "lmkit shuffles all samples".
        """
        self._reading.asked.add(self._path_of(key))
        if self._under(key):
            self._reading.ignored.setdefault(reason, []).append(self._prefix + key)

    def refuse(self, key: str, reason: str, unless: str | None = None) -> None:
        """Raise a `UserError` that names the key and its line.

        Args:
            key: The key.
            reason: What is wrong, and what to do, in whole sentences.
            unless: An option that chooses a part, such as "optimizer". If the user sets it, the key gets a notice.
        """
        if unless is None or unless not in self._reading.chosen:
            raise UserError(f"{self._origin(key)} is not supported. {reason}")
        self.ignore(key, f"{flag_of(unless)} decides")

    def needs_preprocessing(self, keys: Sequence[str], flags: Sequence[str]) -> None:
        """Accept keys that belong to preprocessing, with a notice that gives the command to run.

        Args:
            keys: The keys. The first names the raw data. If it names a finished data folder instead, that is DATA.
            flags: The words that follow `lmkit-preprocess`, apart from `--user-dir` and `--destdir`.
        """
        data = self.get(keys[0])
        if data and (Path(data).expanduser() / "dict.txt").is_file():
            self.set("data", data, keys[0], unless=["data_path"])
            keys, reason = keys[1:], f"the data folder {data} is already preprocessed"
        else:
            words = [word for plugin in self._reading.plugins for word in ("--user-dir", plugin)]
            if self._reading.task and "--task" not in flags:
                words += ["--task", self._reading.task]
            command = shlex.join(["lmkit-preprocess", *words, *flags, "--destdir", "DATA"])
            reason = f"lmkit trains on a data folder. Make one with `{command}`, and give DATA to lmkit-train"
        for key in keys:
            self.ignore(key, reason)

    def _path_of(self, key: str) -> str:
        return normal_key(self._prefix + key)

    def _under(self, key: str) -> dict[str, Any]:
        """Return the key's value, or the values in the section of that name, by their paths. Null is left out."""
        path = self._path_of(key)
        found = {name: entry.value for name, entry in self._reading.values.items() if is_within(name, path)}
        return {name: value for name, value in found.items() if value not in _UNSET}

    def _origin(self, key: str) -> str:
        path, lines = self._reading.path, [self._reading.values[name].line for name in self._under(key)]
        place = f"{path}, line {min(lines)}" if lines else str(path)
        return f"{place}: {self._prefix}{key}"


def is_within(key: str, section: str) -> bool:
    """Return whether the dotted `key` is `section` itself or lies in it."""
    return key == section or key.startswith(f"{section}.")
