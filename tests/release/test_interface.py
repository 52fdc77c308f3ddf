"""A program that was written against a release keeps working."""

import concurrent.futures
import inspect
import multiprocessing
import re

import pytest

import lmkit
from support import ROOT
from tools import api, flags, interface, reference


@pytest.fixture(scope="module")
def call():
    """Calls a function in another process, since the tools import every bundled plugin, which other tests would see."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, **arguments: pool.submit(function, **arguments).result()


def test_every_promised_name_argument_and_flag_is_still_there(call):
    promised = set(reference.PROMISED.read_text().splitlines())
    assert sorted(promised - call(interface.facts, with_inherited=True)) == []
    assert sorted(call(interface.promises) - promised) == [], "run make docs"


def test_the_generated_pages_are_current(call):
    stale = [path.name for path, make in reference.PAGES.items() if path.read_text(encoding="utf-8") != call(make)]
    assert stale == [], "run make docs"


def test_every_public_name_and_member_has_a_docstring_and_every_flag_has_help(call):
    assert api.undocumented() == []
    assert call(flags.flags_without_help) == []


def test_every_public_name_can_be_imported():
    assert len(lmkit.__all__) > 100
    assert [name for name in lmkit.__all__ if inspect.ismodule(getattr(lmkit, name))] == []


def test_the_bundled_plugins_use_the_public_api_alone():
    for path in (ROOT / "examples").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) lmkit\.", path.read_text(), re.MULTILINE), path
