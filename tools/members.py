"""Reads a public class or function from its source: its signature, its docstring's sections, and its members."""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import lmkit

_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: {4}.*)?(?:\n|$))*)", re.MULTILINE)


@dataclasses.dataclass
class Docstring:
    """A docstring, split into its running text and its sections, such as "Args"."""

    text: str
    sections: dict[str, str]

    @classmethod
    def of(cls, value: Any) -> "Docstring":
        """Return the docstring that the source gives a class or a function. An inherited or generated one is none."""
        whole = ast.get_docstring(definition(value)) or ""
        sections = {title: textwrap.dedent(body).strip() for title, body in _SECTION.findall(whole)}
        return cls(_SECTION.sub("", whole).strip(), sections)

    def entries(self, title: str) -> dict[str, str]:
        """Return the `name: description` entries of a section."""
        entries = re.split(r"\n(?=\S)", self.sections[title]) if title in self.sections else []
        return {name: " ".join(text.split()) for name, _, text in (entry.partition(":") for entry in entries)}


@dataclasses.dataclass
class Attribute:
    """A class attribute, a dataclass field or a property. Its type and its default are source text, or empty."""

    name: str
    type: str = ""
    default: str = ""
    description: str = ""


def is_ours(value: Any) -> bool:
    """Return whether the value is a class or a function that lmkit's source defines."""
    return (inspect.isclass(value) or inspect.isroutine(value)) and value.__module__.startswith("lmkit.")


def is_public(cls: type) -> bool:
    """Return whether the class is exported as `lmkit.NAME`."""
    return cls.__name__ in lmkit.__all__ and getattr(lmkit, cls.__name__) is cls


def own_classes(cls: type) -> list[type]:
    """Return the class and its private bases, whose members have no other place on the page."""
    public_bases = [base for base in cls.__mro__[1:] if is_public(base)]
    return [base for base in cls.__mro__ if is_ours(base) and not any(issubclass(b, base) for b in public_bases)]


@functools.cache
def _source(value: Any) -> str:
    return textwrap.dedent(inspect.getsource(value))


@functools.cache
def definition(value: Any) -> ast.FunctionDef | ast.ClassDef:
    """Return the syntax tree of a class or a function."""
    node = ast.parse(_source(value)).body[0]
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    return node


def parameters(function: Any) -> list[str]:
    """Return a function's parameters as the source has them, without `self` or `cls`."""
    arguments = definition(function).args  # type: ignore[union-attr]

    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + list(arguments.defaults)
    found = [written(*pair) for pair in zip(positional, defaults, strict=True) if pair[0].arg not in ("self", "cls")]
    if arguments.vararg:
        found.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        found.append("*")
    found += itertools.starmap(written, zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    if arguments.kwarg:
        found.append(f"**{ast.unparse(arguments.kwarg)}")
    return found


def return_type(function: Any) -> str:
    """Return a function's return annotation. For a context manager, it is the type of what `with` gives."""
    node = definition(function)
    assert isinstance(node, ast.FunctionDef)
    written = ast.unparse(node.returns).strip("'") if node.returns else ""
    if any("contextmanager" in ast.unparse(decorator) for decorator in node.decorator_list):
        return written.replace("Iterator", "ContextManager", 1)
    return written


def function_of(member: Any) -> Any:
    """Return the function behind a method or a property, or None if the member is neither."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, classmethod | staticmethod):
        return member.__func__
    return member if inspect.isfunction(member) else None


def methods(cls: type) -> dict[str, Any]:
    """Return the methods and properties of a class's entry, by name. An override without a docstring has no entry."""
    found: dict[str, Any] = {}
    public_bases = [base for base in cls.__mro__[1:] if is_public(base)]
    for owner in own_classes(cls):
        for node in definition(owner).body:
            if not isinstance(node, ast.FunctionDef) or node.name in found:
                continue
            is_documented = bool(ast.get_docstring(node))
            if node.name == "extra_repr":  # PyTorch's hook for printing
                continue
            is_special = node.name in ("__call__", "__len__", "__getitem__", "__iter__", "__contains__")
            is_override = any(
                is_ours(base) and node.name in vars(base) for public in public_bases for base in public.__mro__
            )
            if (is_special and is_documented) or (not node.name.startswith("_") and (is_documented or not is_override)):
                found[node.name] = vars(owner)[node.name]
    return found


def attributes(cls: type) -> list[Attribute]:
    """Return the attributes that a class declares or that its docstring lists, without its properties."""
    found: dict[str, Attribute] = {}
    for owner in reversed(own_classes(cls)):
        found |= {each.name: each for each in _declared(owner)}
    for owner in reversed(own_classes(cls)):
        for name, description in Docstring.of(owner).entries("Attributes").items():
            found.setdefault(name, Attribute(name)).description = description
    for base in filter(is_public, cls.__mro__[1:]):
        for inherited in attributes(base):
            if inherited.name in found and not found[inherited.name].description:
                found[inherited.name].description = inherited.description
    return [each for name, each in found.items() if name not in old_names(cls) and name not in methods(cls)]


def _declared(cls: type) -> Iterator[Attribute]:
    """Yield the assignments in a class's body. The comment beside or above one is its description."""
    lines = _source(cls).splitlines()
    for node in definition(cls).body:
        target: ast.expr
        if isinstance(node, ast.AnnAssign):
            target, kind = node.target, re.sub(r"^ClassVar(?:\[(.*)\])?$", r"\1", ast.unparse(node.annotation))
        elif isinstance(node, ast.Assign):
            target, kind = node.targets[0], ""
        else:
            continue
        above = itertools.takewhile(lambda line: line.strip().startswith("#"), reversed(lines[: node.lineno - 1]))
        beside = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode()
        comments = re.sub(r"# (noqa|type):[^#]*", "", " ".join([*reversed(list(above)), beside]))
        description = " ".join(word for word in comments.split() if word != "#")
        for name in ast.unparse(target).strip("()").split(", "):
            if not name.startswith("_"):
                yield Attribute(name, kind.strip("'"), _default(cls, name), description)


def _default(cls: type, name: str) -> str:
    """Return the default of a class attribute or a field as Python text, or "" if it has none."""
    if issubclass(cls, tuple):
        value = getattr(cls, "_field_defaults", {}).get(name, dataclasses.MISSING)
    elif field := getattr(cls, "__dataclass_fields__", {}).get(name):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    else:
        value = vars(cls).get(name, dataclasses.MISSING)
    if value is dataclasses.MISSING or inspect.isdatadescriptor(value):
        return ""
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in changed)})"
    return repr(sorted(value) if isinstance(value, set | frozenset) else value)


def old_names(cls: type) -> dict[str, str]:
    """Return the present name of each member that the class also keeps under an earlier name."""
    found: dict[str, str] = {}
    inherited = {name for base in filter(is_public, cls.__mro__[1:]) for name in dir(base)}
    for owner in own_classes(cls):
        found |= vars(owner).get("_renamed", {})
        for name, member in vars(owner).items():
            function = function_of(member)
            is_alias = function and name != function.__name__ and function.__name__ in vars(owner)
            if is_alias and name not in inherited and not name.startswith("_"):
                found[name] = function.__name__
    return found
