"""The table and the plot of many runs."""

import csv
import json
import os
import shutil
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.cli.plot import _curves, _draw, _mean_and_spread
from lmkit.training.trainer import Trainer
from support import refusal, run, saved

SMALL = {"task": "masked_lm", "encoder_layers": 1, "encoder_embed_dim": 16, "tokens_per_sample": 16, "batch_size": 4}
SMALL |= {"cpu": True, "max_update": 4, "validate_interval_updates": 1, "log_interval": 2, "warmup_updates": 0}


def sweep(data, *overrides, **how):
    fixed = [f"{key}={value}" for key, value in SMALL.items()]
    return run("hydra-train -m", f"task.data={data}", *fixed, *overrides, **how)


@pytest.fixture(scope="module")
def swept(data, tmp_path_factory):
    """The folder and the output of a sweep. The rate 0.9 makes the loss rise, and 3 heads do not fit the width."""
    folder = tmp_path_factory.mktemp("sweep")
    axes = "lr=0.9,0.01 encoder_attention_heads=2,3 seed=1,2"
    return folder, sweep(data, axes, f"save_dir={folder} log_format=json", status=2)


def test_a_sweep_goes_on_after_failures_and_ends_with_the_results_of_the_best_checkpoints(swept):
    folder, result = swept
    rows = result.rows()[-4:]
    assert rows == result.rows("sweep") == lmkit.summarize(folder) == run("summarize --log-format json", folder).rows()
    assert [(*row["setting"].values(), row["runs"], row["averaged"]) for row in rows] == [
        (2, 0.01, 2, 2), (2, 0.9, 2, 2), (3, 0.01, 2, 0), (3, 0.9, 2, 0)
    ]  # fmt: skip
    for row in rows[:2]:
        runs = folder.glob(f"lr={row['setting']['lr']},encoder_attention_heads=2,*")
        best = [saved(each / "checkpoint_best.pt")["training"]["progress"] for each in runs]
        losses = [each["best"] for each in best]
        assert (row["mean"]["loss"], row["std"]["loss"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
        assert row["mean"]["update"] == statistics.mean(each["updates"] for each in best)
    assert rows[1]["mean"]["update"] < 4
    assert [(each["status"], "not a multiple" in each["reason"]) for each in rows[2]["left_out"]] == [
        ("failed", True)
    ] * 2

    table = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [each["loss_mean"] for each in table] == [*(str(row["mean"]["loss"]) for row in rows[:2]), "", ""]
    text = run("summarize", folder).out
    assert f"{rows[0]['mean']['loss']:.3f} ± {rows[0]['std']['loss']:.3f}" in text
    assert (text.count("0 of 2"), text.count("Left out")) == (2, 4)


def test_the_plot_has_a_mean_and_a_band_for_each_setting(swept):
    pytest.importorskip("matplotlib")
    folder, _ = swept
    (axes,) = _draw(_curves(folder, None, True), ["loss"]).axes
    logs = [each.read_text().splitlines() for each in folder.glob("lr=0.01,*/metrics.jsonl")]
    losses = np.array([[row["loss"] for row in map(json.loads, log) if row["split"] == "valid"] for log in logs])
    assert axes.lines[1].get_ydata() == pytest.approx(losses.mean(0))
    assert axes.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        (losses.mean(0) + losses.std(0, ddof=1)).max()
    )
    assert run("plot", folder, "--metrics loss,lr -o curves.svg").err.count("Left out") == 4
    assert "encoder_attention_heads=2, lr=0.9 (2 runs), valid" in Path("curves.svg").read_text()
    updates, mean, spread = _mean_and_spread([[(1, 1.0), (3, 3.0)], [(2, 4.0), (3, 3.0), (4, 5.0)]])
    assert (updates.tolist(), mean.tolist(), spread.tolist()) == ([1, 2, 3, 4], [1, 3, 3, 5], [0, 2**0.5, 0, 0])


def test_a_stopped_sweep_shows_what_is_missing_and_is_completed_later(data, monkeypatch):
    count = Trainer._count

    def stop_the_second_job(self, *arguments):
        count(self, *arguments)
        if self.cfg.common.seed == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    Path("checkpoints").mkdir()
    Path("checkpoints/sweep.csv").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_count", stop_the_second_job)
        out = sweep(data, "seed=1,2,3", status=143).out
    assert "1 of 3" in out and "seed=2: unfinished. Stopped by SIGTERM" in out and "seed=3: not started" in out
    assert "sweep.csv is not written" in sweep(data, "seed=2,3").err
    assert [(row["runs"], row["averaged"]) for row in lmkit.summarize("checkpoints")] == [(3, 3)]
    assert Path("checkpoints/sweep.csv").read_text() == "mine"


def test_a_mistake_in_every_job_stops_the_sweep_at_once(data):
    assert sweep(data, "seed=1,2 max_updat=3", status=2).err.count("error: ") == 1
    assert not Path("checkpoints").exists()
    Path("checkpoints").mkdir()
    Path("checkpoints/sweep.json").write_text("{}")
    assert "sweep.json is in the way" in sweep(data, "seed=1,2", status=2).err


def test_the_runs_of_a_loop_are_grouped_by_what_differs(data):
    shutil.copytree(data, "=data;+1")
    lmkit.train("=data;+1", **SMALL | {"encoder_embed_dim": 8}, save_dir="loop/narrow")
    for seed in (1, 2):
        lmkit.train(data, **SMALL, seed=seed, save_dir=f"loop/wide/{seed}", keep_last_epochs=seed)
    with pytest.raises(lmkit.UserError):
        lmkit.train(data, **SMALL, best_checkpoint_metric="los", save_dir="loop/mistaken")
    rows = lmkit.summarize("loop", output="table.csv")
    assert [list(row["setting"]) for row in rows] == [["data", "encoder_embed_dim", "best_checkpoint_metric"]] * 3
    assert [(row["runs"], row["averaged"]) for row in rows] == [(1, 0), (2, 2), (1, 1)]
    assert (rows[0]["left_out"][0]["status"], rows[2]["std"]["loss"]) == ("failed", None)
    assert Path("table.csv").read_text().splitlines()[3].startswith("'=data;'+1,8,")

    for seed, status in ((1, None), (2, "running")):  # as the first release wrote it, and as a killed run leaves it
        path = Path(f"loop/wide/{seed}/run.json")
        record = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("given", "status")}
        path.write_text(json.dumps(record | ({"status": status} if status else {})))
    (row,) = lmkit.summarize("loop/wide")
    assert (row["averaged"], row["left_out"][0]["status"]) == (1, "unfinished")
    Path("loop/wide/1/metrics.jsonl").write_text("oops\n")
    assert "unreadable. loop/wide/1/metrics.jsonl, line 1" in run("summarize loop").out
    assert "holds no run" in refusal("summarize", data)
    assert "must end in .csv" in refusal("summarize loop --output table.xlsx")
