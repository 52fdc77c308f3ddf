import errno
import json
import shutil
from pathlib import Path

import pytest

from lmkit.cli.plot import _curves, _draw
from support import refusal, run

pytest.importorskip("matplotlib")


def test_the_curves_are_the_rows(trained):
    rows = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    loss, rate = _draw(_curves(trained, "run", True), ["loss", "lr"]).axes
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


def test_the_metric_that_chose_the_best_checkpoint_is_plotted_by_default():
    row = {"split": "valid", "num_updates": 1, "loss": 1, "lr": 1, "wps": 1, "recall": 1, "f1": 1, "best_f1": 1}
    Path("log.jsonl").write_text(json.dumps(row) + "\n")
    run("plot log.jsonl --output curves.svg")
    picture = Path("curves.svg").read_text()
    assert "<!-- f1 -->" in picture and "recall" not in picture


def test_mistakes(trained):
    Path("bad.jsonl").write_text('oops\n{"split": "train", "num_updates": 1}\n')
    assert "bad.jsonl, line 1" in refusal("plot bad.jsonl")
    assert "Did you mean loss" in refusal("plot", trained, "--metrics los")
    assert "names no metric" in refusal("plot", trained, "--metrics ,")
    assert "must end in" in refusal("plot", trained, "-o curves.doc")


@pytest.mark.parametrize("metrics", [["loss"], ["loss", "lr", "wps"]])
@pytest.mark.parametrize(("count", "name"), [(1, "a"), (3, "sweeps/roberta/common.seed=1," * 3), (20, "W" * 200)])
def test_the_legend_fits_below_panels_of_the_usual_size(trained, metrics, count, name):
    figure = _draw([_curves(trained, f"{name}{number}", True)[0] for number in range(count)], metrics)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    assert all(axes.get_tightbbox().y0 >= box.y1 and axes.bbox.height > 2.5 * figure.dpi for axes in figure.axes)
    assert "".join(legend.get_texts()[0].get_text().split()) == f"{name}0,train"


def test_the_output_is_never_a_log_that_is_read(trained):
    shutil.copy(trained / "metrics.jsonl", "log.svg")
    Path("run").mkdir()
    Path("run/metrics.jsonl").symlink_to("../log.svg")
    for source in ("log.svg", "run"):
        assert "would overwrite the input" in refusal("plot", trained, source, "--output run/../log.svg")
    assert Path("log.svg").read_bytes() == (trained / "metrics.jsonl").read_bytes()


def test_a_failed_write_leaves_the_earlier_picture(trained, monkeypatch):
    def fill_the_disk(self, stream, **options):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("curves.png").write_bytes(b"earlier")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fill_the_disk)
    assert "No space left" in refusal("plot", trained)
    assert Path("curves.png").read_bytes() == b"earlier"
