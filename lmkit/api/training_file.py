"""A training whose `--config` file is another trainer's, such as one of Hugging Face's `TrainingArguments`."""

import shlex
from collections.abc import Sequence
from typing import Any

from lmkit.api.request import Outcome, Request
from lmkit.config.fields import Option, flag_of, options_of, plain
from lmkit.config.layouts.translation import Translation, translate
from lmkit.config.placement import place
from lmkit.config.resolve import Schema, resolve
from lmkit.config.selection import select
from lmkit.config.settings import Setting, last_value
from lmkit.distributed.job import Job
from lmkit.errors import UserError
from lmkit.messages import notice, unless_repeated


def with_translated_file(request: Request) -> Request:
    """Return the request with its config file in lmkit's terms. If the file is lmkit's own, the request is the same."""
    translation = translate(request.early)
    return TranslatedRequest(request, translation) if translation else request


class TranslatedRequest(Request):
    """A request in which the settings that another trainer's file stands for take the place of that file's keys."""

    def __init__(self, request: Request, translation: Translation) -> None:
        self._request, self._translation = request, translation
        super().__init__(self._translated(request.early))

    def settings(self, schema: Schema, inherited: Sequence[Setting] = ()) -> list[Setting]:
        known = [*inherited, *self.early]
        criterion = _criterion_for_smoothing(schema, known)
        return [*criterion, *self._translated(self._request.settings(schema, [*criterion, *known]))]

    def possible_data(self) -> list[str]:
        return [*super().possible_data(), *self._request.possible_data()]

    def start_ranks(self, count: int, job: Job | None, heartbeat_timeout: float) -> Outcome:
        return self._request.start_ranks(count, job, heartbeat_timeout)

    def print_notices(self) -> None:
        """Say which of the file's keys have no effect, and why."""
        for message in self._translation.notices():
            notice(message)

    def print_flags(self, schema: Schema, user: Sequence[Setting], inherited: Sequence[Setting]) -> None:
        """Print the flags that would replace the file, given the run's settings: the `user`'s and a checkpoint's."""
        with unless_repeated(True):  # the training resolves them again
            resolved = resolve(schema, user, inherited)
            classes: dict[str, type] = {section: type(config) for section, config in resolved.sections.items()}
            placed = place(schema, classes, user)
        flags = {}
        for section, choices in schema.components.items():
            choosing = [setting for setting in user if setting.key == f"{section}._name"]
            if choosing and choosing[-1].is_translated:
                flags[choices.flag] = [choices.flag, resolved.names[section]]
        for (section, name), setting in placed.items():
            if setting.is_translated:
                flags[name] = _as_words(options_of(classes[section])[name], getattr(resolved.sections[section], name))
        words = [word for each in flags.values() for word in each]
        notice(f"{self._translation.path} stands for: {shlex.join(words)}")

    def _translated(self, settings: Sequence[Setting]) -> list[Setting]:
        flags = [setting for setting in settings if setting.file is None]
        return [*self._translation.settings(flags), *flags]


def _criterion_for_smoothing(schema: Schema, settings: Sequence[Setting]) -> list[Setting]:
    """Return the setting that swaps the cross-entropy for its smoothed form, if the file asks for label smoothing."""
    asking = [each for each in settings if each.is_translated and each.origin.endswith("label_smoothing_factor")]
    criterion = select(schema, settings).get("criterion") if asking else None
    if criterion is None or "label_smoothing" in options_of(criterion.options()):
        return []
    if criterion.name != "cross_entropy" or last_value(settings, "criterion._name"):
        raise UserError(f"{asking[0].origin} is not supported by --criterion {criterion.name}. Remove the key.")
    return [Setting("criterion", "label_smoothed_cross_entropy", asking[0].origin, is_translated=True)]


def _as_words(option: Option, value: Any) -> list[str]:
    """Return the words of a command that give an option this value."""
    flag, value = flag_of(option.name), plain(value)
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        return [flag if value else flag_of(option.opposite)]
    items = [_number_or_text(item) for item in (value if isinstance(value, list) else [value])]
    if option.metadata.get("many"):
        return [flag, *items]
    if option.type == list[str]:
        return [word for item in items for word in (flag, item)]
    return [flag, ",".join(items)]


def _number_or_text(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
