"""`python -m benchmarks gpu`, on the CPU."""

import os
import re
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

from benchmarks.gpu import command, plan, report
from benchmarks.gpu.parts import Outcome, Part
from benchmarks.gpu.scheduler import ROOT, Scheduler
from support.ranks import all_end

PLANTED = """
import os, signal, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu.parts import Finding, SkippedError

def fine(): return Finding("Fine.", os.getpid())
def skip(): raise SkippedError("Not here.")
def fail(): raise ValueError("Wrong.")
def crash(): print("last words"); os.kill(os.getpid(), signal.SIGKILL)

def hang(note=None):
    if note:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
        Path(f"{note}.new").write_text(f"{os.getpid()} {child.pid}")
        os.rename(f"{note}.new", note)
    time.sleep(3600)

def loss_with_a_wrong_gradient():
    from benchmarks.gpu import kernel_checks
    module = sys.modules["lmkit.kernels.vocabulary_loss"]
    right = module.cross_entropy
    module.cross_entropy = lambda *given: right(*given)._replace(factors=None)
    return kernel_checks.vocabulary_loss("bf16", False)
"""


@pytest.fixture(autouse=True)
def _planted(monkeypatch, tmp_path):
    Path("planted.py").write_text(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def parts(*names):
    return [Part(name, f"planted:{name}") for name in names]


def outcomes_of(given, is_stopped=lambda: False, **how):
    found = []
    Scheduler(Path.cwd(), found.append, is_stopped).run(given, **{"workers": 1} | how)
    return found


def test_the_whole_command_reports_a_planted_fault_and_runs_all_other_parts(monkeypatch):
    checks = plan.checks()
    monkeypatch.setattr(plan, "checks", lambda: [*parts("loss_with_a_wrong_gradient"), *checks])
    status = command.main(["--workers", "1", "--seconds", "5000"])
    text = Path("gpu-report.md").read_text()
    found = dict(re.findall(r"^\| (.+?) \| (.+?) \|", text.partition("## All parts")[2], re.MULTILINE)[1:])
    unusual = {name: outcome for name, outcome in found.items() if outcome != "passed" and "compile" not in name}
    assert unusual == {"loss_with_a_wrong_gradient": "failed"}, text
    assert status == 1
    assert {outcome for name, outcome in found.items() if "compile" in name} == {"passed", "skipped"}, text
    assert "with a bias, gradient 1" in text.partition("## Failures")[2]
    assert {part.name for part in [*checks, *plan.timings()]} < found.keys()
    for name in ("span_qa (spans) in fp16", "language_modeling (causal) in bf16, compiled"):
        assert found[f"training {name}"] == "passed"
    assert "Nothing ran on a GPU" in text
    assert re.search(r"2 times transformers \| lmkit \| \d+\.\d\d \| not judged", text)


def test_a_part_that_fails_or_crashes_costs_only_its_process():
    found = outcomes_of(parts("fine", "skip", "fine", "fail", "fine", "crash", "fine"))
    assert [each.status for each in found] == ["passed", "skipped", "passed", "failed", "passed", "crashed", "passed"]
    first, second, third, fourth = (each.value for each in found[::2])
    assert first == second != third != fourth
    assert (found[3].text, found[5].log) == ("ValueError: Wrong.", "last words")
    assert "signal 9" in found[5].text


def test_a_part_that_hangs_is_killed_with_its_children_and_the_next_one_runs(monkeypatch, tmp_path):
    """The clock stands still, but for one jump when the part has begun to hang."""
    note = tmp_path / "pids"
    clock = types.SimpleNamespace(monotonic=lambda: 100.0 if note.exists() else 0.0, sleep=time.sleep)
    monkeypatch.setattr("benchmarks.gpu.scheduler.time", clock)
    found = outcomes_of([Part("hang", "planted:hang", (str(note),)), *parts("fine")], limit=50)
    assert [each.status for each in found] == ["hung", "passed"]
    assert all_end([int(pid) for pid in note.read_text().split()])


def test_the_budget_ends_the_command_and_the_report_names_what_had_no_turn(monkeypatch):
    monkeypatch.setattr(plan, "checks", lambda: [Part(plan.MACHINE, "planted:hang"), *parts("fine")])
    assert command.main(["--seconds", "1e-9"]) == 3
    assert "**fine**: out of time. It had not had its turn" in Path("gpu-report.md").read_text()
    running, waiting = outcomes_of(parts("hang", "fine"), deadline=time.monotonic() + 1)
    assert (running.status, waiting.status) == ("out of time", "out of time")


def test_a_signal_ends_the_workers_and_leaves_a_report():
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks", "gpu", "--workers", "1", "--seconds", "5000"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert plan.MACHINE in process.stdout.readline()
    process.terminate()
    process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert "when the command was stopped" in Path("gpu-report.md").read_text()


def test_only_its_own_report_or_a_named_file_is_replaced(capsys):
    at_once, path = ["--seconds", "1e-9"], Path("gpu-report.md")
    path.write_text("My notes")
    for flags in ([], ["--report", "."], ["--report", "absent/report.md"], ["--report", "new.md", "--workers", "0"]):
        with pytest.raises(SystemExit, match="2"):
            command.main(at_once + flags)
    assert path.read_text() == "My notes"
    assert "name a file with --report" in capsys.readouterr().err
    assert command.main([*at_once, "--report", str(path)]) == command.main(at_once) == 3
    assert report.is_report(path)


def test_only_an_h100_is_judged_by_the_targets():
    speeds = {(plan.GPT2, plan.COMPILED): 504e3, (plan.GPT2, plan.EAGER): 360e3, (plan.BERT, plan.PEER): 300e3}
    speeds[plan.BERT, plan.COMPILED] = 570e3
    timings = [Outcome(part.name, "crashed", "") for part in plan.timings() if part.arguments not in speeds]
    timings += [Outcome(plan.timing_name(*key), "passed", "", value=speed) for key, speed in speeds.items()]

    def verdicts(gpu):
        text = report.render([Outcome(plan.MACHINE, "passed", gpu, value=gpu), *timings], 1, 480)
        return re.findall(r"\| ((?:met|missed|not judged).*) \|", text)

    assert verdicts("NVIDIA H100 80GB HBM3") == ["met, at 105.0%", "missed, at 75.0%", "missed, at 95.0%", "not judged"]
    assert all(verdict.startswith("not judged") for verdict in verdicts("NVIDIA A100"))


@pytest.mark.parametrize("change", [{"loss": 5.2}, {"gnorm": 1.2}, {"loss": None}, {"num_updates": 2}])
def test_a_log_that_differs_is_refused(change):
    from benchmarks.gpu.run_checks import compare_rows

    row = {"split": "train", "num_updates": 1, "loss": 5.0, "gnorm": 1.0}
    compare_rows([row | {"loss": 5.01}], [row])
    with pytest.raises(AssertionError):
        compare_rows([row | change], [row])
