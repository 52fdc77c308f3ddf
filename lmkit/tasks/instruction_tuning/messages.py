"""Checking the messages of a conversation, and bringing their usual spellings into one form."""

from collections.abc import Mapping, Sequence
from typing import Any

from lmkit.data.readers.findings import Findings, checked_text
from lmkit.errors import UserError
from lmkit.messages import excerpt

Message = dict[str, str]  # it has the keys "role" and "content"

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
}
_KEYS = (("role", "content"), ("from", "value"))  # the second pair is ShareGPT's


def checked_messages(value: Any, where: str, findings: Findings) -> list[Message]:
    """Return a list of messages with the roles system, user and assistant, or raise a `UserError`.

    Args:
        value: The messages, each with `role` and `content`, or with `from` and `value`.
        where: Their location, for messages to the user.
        findings: Gets the keys that are not used.
    """
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise UserError(f'{where}: the messages must be a list such as [{{"role": "user", "content": "Hello"}}].')
    return [_checked(each, f"{where}: message {number}", findings) for number, each in enumerate(value, 1)]


def _checked(message: Any, where: str, findings: Findings) -> Message:
    given = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    keys = next((keys for keys in _KEYS if keys[0] in given), None)
    if keys is None:
        raise UserError(f'{where} has no role. Write it as in {{"role": "user", "content": "Hello"}}.')
    if given.get("tool_calls") or given.get("function_call"):
        raise UserError(f"{where} calls a tool, which lmkit does not read. Write the call into its content.")
    role = checked_text(given[keys[0]], f"{where}: the role").strip().casefold()
    if role not in _ROLES:
        raise UserError(f"{where} has the role {excerpt(role)}. Use system, user or assistant.")
    for key in given:
        if key not in keys:
            findings.add(f"messages with the key {excerpt(str(key))}, which is not used", where)
    return {"role": _ROLES[role], "content": _text(given.get(keys[1]), f"{where}: the {keys[1]}")}


def _text(content: Any, where: str) -> str:
    """Return a message's content, which is a text or a list of parts such as {"type": "text", "text": "Hello"}."""
    if not isinstance(content, list):
        return checked_text(content, where)
    if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        raise UserError(f"{where} has a part that is not text, such as an image. Remove that part.")
    return "".join(checked_text(part.get("text"), where) for part in content)
