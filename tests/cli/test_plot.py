import json
import shutil
from pathlib import Path

import pytest

from lmkit.cli.plot import _draw, _read
from support import refusal, run

pytest.importorskip("matplotlib")


def test_the_curves_are_the_rows(trained):
    rows = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    loss, rate = _draw([("run", _read(trained))], ["loss", "lr"]).axes
    for line, split, metric in [
        (loss.lines[0], "train", "loss"),
        (loss.lines[1], "valid", "loss"),
        (rate.lines[0], "train", "lr"),
    ]:
        assert line.get_xydata().tolist() == [
            [row["num_updates"], row[metric]] for row in rows if row["split"] == split
        ]


def test_names_stay_text_and_a_torn_last_row_is_reported(trained):
    name = Path("_<b>$\\nonsense$")
    name.mkdir()
    shutil.copy(trained / "metrics.jsonl", name)
    with (name / "metrics.jsonl").open("a") as stream:
        stream.write('{"split": "tr')
    assert "cut short" in run("plot", trained, name, "--output curves.svg").err
    assert "_&lt;b&gt;$\\nonsense$, valid" in Path("curves.svg").read_text()
    run("plot", trained)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes(trained):
    Path("bad.jsonl").write_text('oops\n{"split": "train", "num_updates": 1}\n')
    assert "bad.jsonl, line 1" in refusal("plot bad.jsonl")
    assert "Did you mean loss" in refusal("plot", trained, "--metrics los")
    assert "must end in" in refusal("plot", trained, "-o curves.doc")
