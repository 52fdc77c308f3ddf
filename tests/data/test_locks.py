import errno
import fcntl
from pathlib import Path

import pytest

from lmkit import UserError
from lmkit.files import exclusive
from support import run


def test_a_folder_has_one_writer_at_a_time_and_the_lock_file_keeps_its_content(monkeypatch):
    monkeypatch.setattr("lmkit.files._LOCK_WAIT", 0)
    Path("out").mkdir()
    Path("out/.lock").write_text("mine")
    for _ in range(2):
        with exclusive(Path("out"), "--destdir"), pytest.raises(UserError, match="Another lmkit command"):
            exclusive(Path("out"), "--destdir").__enter__()
    assert Path("out/.lock").read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    Path("a.txt").write_text("a b\n")
    assert "has no locks" in run("preprocess --trainpref a.txt --destdir out").err
