"""Running a chat template in Jinja's sandbox, with the settings and functions that Hugging Face's templates expect."""

import json
import re
import time
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from lmkit.errors import UserError

# transformers has a tag that marks the answers. lmkit finds them itself, so the tag becomes a block without effect.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class _Refusal(Exception):
    """A template has called `raise_exception`."""


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class SandboxedTemplate:
    """A compiled template. It cannot read files, reach Python's objects or change its arguments.

    Args:
        source: The template's text.
        name: What messages call it, such as "the chat template".
    """

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json  # Jinja's own escapes the characters of HTML
        environment.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"Line {error.lineno} of {name} is not valid Jinja: {error.message} Mend it.") from None

    def render(self, **variables: Any) -> str:
        """Return the template's text for these variables. Any failure raises a `UserError`."""
        try:
            return self._template.render(variables)
        except _Refusal as refusal:
            raise UserError(f"{self._name} refuses the conversation: {str(refusal)[:300]!r}.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"{self._name} fails with {type(error).__name__}: {str(error)[:300]}.") from None
