"""Reading the file of `--config`, in YAML or JSON. Its keys are flags' names, either flat or in fairseq's sections."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lmkit.config.settings import FileValue, ParsedFile, Setting, normal_key
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.ownership import note_input

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 10_000  # after aliases are expanded


def read_config(path: Path) -> list[Setting]:
    """Return the settings in a config file. Each knows its line, for error messages."""
    root = compose_file(path)
    settings = []
    values: dict[str, FileValue] = {}
    parsed = ParsedFile(path, values)  # for training, which also takes other trainers' layouts
    for key, line, node in _entries(root, path) if root else []:
        if key == "defaults":
            raise UserError(f"{path}, line {line}: a `defaults` list needs lmkit-hydra-train. Use that command.")
        if key == "hydra":
            notice(f"{path}, line {line}: the hydra section changes nothing here.")
            continue
        values |= {normal_key(each.key): each for each in _leaves(key, line, node, path)}
        inner = _entries(node, path) if isinstance(node, yaml.MappingNode) else [("", line, node)]
        for name, line, item in inner:
            dotted = f"{key}.{name}" if name else key
            origin = f"{path}, line {line}: {dotted}"
            settings.append(Setting(dotted, _value(item, path), origin, interpolate=True, file=parsed))
    return settings


def _leaves(key: str, line: int, node: yaml.Node, path: Path) -> Iterator[FileValue]:
    """Yield the value of `key`, or if that is a section, all the values in it."""
    if not isinstance(node, yaml.MappingNode):
        yield FileValue(key, line, _value(node, path))
        return
    for name, inner_line, item in _entries(node, path):
        yield from _leaves(f"{key}.{name}", inner_line, item, path)


def compose_file(path: Path) -> yaml.MappingNode | None:
    """Parse a config file into YAML nodes, or return None if it is empty. A file that is too large or deep is refused.

    Scalars stay text, because each option's type decides how its value is read.
    """
    note_input(path)
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
        if raw.startswith((b"PK\x03\x04", b"\x80")):  # the starts of what torch.save and pickle write
            raise UserError(
                f"{path} is a pickle, which lmkit does not open, and a config is YAML or JSON. For a "
                "training_args.bin, save the text of TrainingArguments.to_json_string() instead."
            )
        if len(raw) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a config. Is it the right file?")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if path.suffix.lower() == ".json":
        text = _json_as_yaml(text, path)
    try:
        _check_depth(text, path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{path}, line {line}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}, line 1: a config must be a mapping of `option: value`.")
    _check_size(root, path)
    return root


def _json_as_yaml(text: str, path: Path) -> str:
    """Check JSON text, and remove its tabs and escapes so that the YAML parser, which gives line numbers, reads it."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} nests deeper than {MAX_DEPTH} levels or has a huge number.") from None
    strings = re.compile(r'"(?:[^"\\]|\\.)*"')
    return strings.sub(lambda match: json.dumps(json.loads(match[0]), ensure_ascii=False), text).expandtabs(1)


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UserError(f"{path}, line {line}: nested deeper than the limit of {MAX_DEPTH} levels.")


def _check_size(root: yaml.Node | None, path: Path) -> None:
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            items = [pair[1] for pair in node.value] if isinstance(node, yaml.MappingNode) else node.value
            waiting += [(item, depth + 1) for item in items]
            count += len(items)
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"{path} is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels once its aliases "
                "are expanded. Remove the aliases that repeat."
            )


def _entries(node: yaml.Node, path: Path) -> list[tuple[str, int, yaml.Node]]:
    """Return (key, line, value) for each entry of a YAML mapping, including those merged in with `<<`."""
    merged: dict[str, tuple[str, int, yaml.Node]] = {}
    own: dict[str, tuple[str, int, yaml.Node]] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{path}, line {line}: a key must be an option's name.")
        if key.value == "<<":
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for source in reversed(sources):  # in YAML, the first of a list wins
                if not isinstance(source, yaml.MappingNode):
                    raise UserError(f"{path}, line {line}: << merges a mapping, or a list of them. Write `<<: *NAME`.")
                merged |= {entry[0]: entry for entry in _entries(source, path)}
        elif key.value in own:
            raise UserError(f"{path}, line {line}: {key.value} is set a second time. Keep one of the two.")
        else:
            own[key.value] = (key.value, line, value)
    return list((merged | own).values())


def _value(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key: _value(item, path) for key, _, item in _entries(node, path)}
    return None if node.tag.endswith(":null") else node.value
