"""A program that was written against a release keeps working."""

import ast
import re

import lmkit
from support import ROOT
from tools import interface, reference


def test_every_promised_name_argument_and_flag_is_still_there():
    promised, true = set(reference.PROMISED.read_text().splitlines()), interface.facts()
    assert sorted(promised - true) == []
    assert sorted(true - promised) == [], "run make docs"


def test_the_generated_pages_are_current():
    assert [path.name for path, make in reference.PAGES.items() if path.read_text() != make()] == [], "run make docs"


def test_type_checkers_see_the_same_names():
    imports = [
        node
        for node in ast.walk(ast.parse((ROOT / "lmkit/__init__.py").read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    seen = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert seen == {name: f"lmkit.{home}" for name, home in lmkit._HOMES.items()}


def test_the_bundled_plugins_use_the_public_api_alone():
    for path in (ROOT / "examples").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) lmkit\.", path.read_text(), re.MULTILINE), path
