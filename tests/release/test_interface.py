"""A program that was written against a release keeps working."""

import inspect
import re

import lmkit
from support import ROOT
from tools import interface, reference


def test_every_promised_name_argument_and_flag_is_still_there():
    promised, true = set(reference.PROMISED.read_text().splitlines()), interface.facts()
    assert sorted(promised - interface.facts(with_inherited=True)) == []
    assert sorted(true - promised) == [], "run make docs"


def test_the_generated_pages_are_current():
    assert [path.name for path, make in reference.PAGES.items() if path.read_text() != make()] == [], "run make docs"


def test_every_public_name_can_be_imported():
    assert len(lmkit.__all__) > 100
    assert [name for name in lmkit.__all__ if inspect.ismodule(getattr(lmkit, name))] == []


def test_the_bundled_plugins_use_the_public_api_alone():
    for path in (ROOT / "examples").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) lmkit\.", path.read_text(), re.MULTILINE), path
