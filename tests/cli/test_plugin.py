import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, TINY, make_data, prose, refusal, run, spawn
from support.every_task import PLUGINS, every_task, tasks_without_data

CHECKS = ["seed", "padding", "split", "causal", "generation", "gradients", "overfit", "device", "resume", "ranks"]
FAULTY = (
    f"--user-dir {ROOT}/tests/support/faulty.py --task faulty --sample-break-mode eos --batch-size 4 --log-format json"
)
EXHAUSTIVE = bool(os.environ.get("LMKIT_EXHAUSTIVE"))


def test_a_sound_plugin_passes_every_check(data):
    rows = run("plugin check", data, FAULTY).rows()
    assert [(row["check"], row["result"]) for row in rows] == [(name, "ok") for name in CHECKS]
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize(
    ("fault", "cure"),
    list(
        zip(
            CHECKS,
            [
                "rng",
                "src_lengths",
                "sum",
                "causal=True",
                "keep the padding and the other rows out",
                "model.spare.weight",
                "depends on the input",
                "device=x.device",
                "begin_update",
                "rank",
            ],
            strict=True,
        )
    ),
)
def test_each_check_finds_its_fault_and_names_the_cure(data, fault, cure):
    (row,) = run("plugin check", data, FAULTY, f"--fault {fault} --only {fault}", status=1).rows()
    assert (row["result"], cure in row["detail"], "Mend this first" in row["detail"]) == ("FAILED", True, False), row


@pytest.mark.parametrize(
    ("fault", "result", "line", "hint"),
    [
        ("device", "FAILED", "torch.ones(logits.size(-1))", "device=x.device"),
        ("wait", "FAILED", "logits.sum().item()", "Keep it as a tensor"),
        ("validation", "FAILED", "np.asarray(each)", "Before NumPy"),
        ("prediction", "FAILED", "self.stack(src_tokens, layout)", "ids.to(handle.device)"),
        ("mask", "ok", "logits[logits > 0]", "multiply by a mask"),
        ("autocast", "skipped", "torch.autocast(", "cannot rehearse"),
    ],
)
def test_the_device_check_names_the_plugins_line_and_what_to_write(data, fault, result, line, hint):
    (row,) = run("plugin check", data, FAULTY, f"--fault {fault} --only device", status=int(result == "FAILED")).rows()
    source = (ROOT / "tests/support/faulty.py").read_text().splitlines()
    number = next(number for number, text in enumerate(source, 1) if line in text)
    assert (row["result"], f"faulty.py, line {number}:" in row["detail"], hint in row["detail"]) == (result, True, True)


@pytest.mark.parametrize(
    ("name", "factor", "result"),
    [
        ("by_name", 'torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")', "skipped"),
        ("checked_inside", "torch.distributions.Bernoulli(logits=loss.detach()).sample()", "ok"),
        ("made_alike", "loss.new_tensor([1.0]) * torch.ones_like(torch.ones(1), device=loss.device)", "ok"),
        ("broken", "1 / 0", "FAILED"),
    ],
)
def test_the_device_check_fails_no_correct_plugin(data, name, factor, result):
    Path(f"{name}.py").write_text(
        "import lmkit, torch\n"
        f"@lmkit.register_criterion({name!r})\n"
        "class Scaled(lmkit.Criterion):\n"
        "    def forward(self, model, batch):\n"
        "        loss = lmkit.token_loss(model, batch)\n"
        f"        return lmkit.Scores(dict(loss=lmkit.Mean((loss * ({factor})).sum(), 1)))\n"
    )
    flags = f"--task masked_lm {TINY} --user-dir {name}.py --criterion {name} --only device"
    assert [row["result"] for row in run("plugin check", data, flags, status=None).rows()] == [result]


def test_every_built_in_task_and_bundled_plugin_passes():
    """Resuming and two ranks are tested for all of them elsewhere; LMKIT_EXHAUSTIVE=1 runs those checks here too."""
    tasks, only = every_task(), "" if EXHAUSTIVE else f"--only {','.join(CHECKS[:-2])}"
    del tasks["empty"]
    assert not tasks_without_data(tasks)
    for flags, _ in tasks.values():
        done = run("plugin check", flags, PLUGINS, only, "--log-format json", status=None)
        rows = [row for row in done.rows() if row["check"] not in ("causal", "generation")]
        assert [row for row in rows if row["result"] != "ok" or row["detail"]] == [], flags
        assert done.status == 0, done.err
    experts = run("plugin check", tasks["causal"][0], PLUGINS, only, "--arch mixture_of_experts --log-format json")
    assert {row["result"] for row in experts.rows()} == {"ok"}


def test_a_new_plugin_passes_its_test_and_is_found_once_it_is_installed():
    run("plugin new my-idea")
    assert "exists" in refusal("plugin new my-idea")
    assert all("Choose another" in refusal("plugin new", name) for name in ("masked_lm", "json"))
    assert "my-idea/my_idea/__init__.py" in spawn("plugin list --user-dir my-idea").out
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "site", "./my-idea"]
    for command in ([sys.executable, "-m", "pytest", "my-idea"], pip):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    installed = {"env": {"PYTHONPATH": f"{Path('site').resolve()}:{os.environ.get('PYTHONPATH', '')}"}}
    make_data("data", prose(20))
    spawn("train data --task my_idea --max-update 1 --num-workers 1", **installed)
    spawn("validate data --path checkpoints/checkpoint_last.pt", **installed)
    assert "  my_idea: " in spawn("plugin list", **installed).out
    Path("site/my_idea/__init__.py").write_text("1 / 0")
    assert "my_idea failed to import" in spawn("plugin list", **installed).err
