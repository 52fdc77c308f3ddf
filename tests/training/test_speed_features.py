"""Compiling, not waiting for the device, and what a user is told about speed."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode

import lmkit
from lmkit.cli.arguments import Arguments
from lmkit.cli.train import LINE
from lmkit.data.datasets.base import make_batch
from lmkit.distributed.device import HOST, Device, peak_flops_of
from lmkit.kernels import native, on_host, to_device, use_compiler
from lmkit.modules.flops import counting_flops
from lmkit.training.launch import Origin, prepare, starting_objective
from lmkit.training.profile import Profile
from support import TINY, run, words
from support.every_task import every_task


def objective_and_batches(flags):
    origin = Origin(None, None, None)
    cfg, task, _ = prepare(Arguments(LINE, words(flags, "--cpu")).settings(), origin)
    dataset = task.dataset(lmkit.Split("train", training=True))
    return starting_objective(cfg, task, origin).train(), lambda count: make_batch(dataset, np.arange(count), 1, 1)


def test_no_pass_of_a_built_in_task_waits_for_the_device():
    """A tensor on the `meta` device has no values, so whatever would wait for them fails there."""
    tasks, device = every_task(), Device(torch.device("meta"))
    flags = [tasks[name][0] for name in ("masked", "causal", "bert", "classes", "choices", "spans")]
    for each in [*flags, f"{flags[1]} --isolate lines", f"{flags[-1]} --arch longformer --attention-window 2"]:
        objective, batch = objective_and_batches(each)
        scores = objective.to("meta")(device.put(batch(3)))
        sum(total for total, _ in scores.losses.values()).backward()
        assert objective.model.stack.embeddings.tokens.weight.grad.is_meta


def test_a_changed_tensor_is_not_taken_for_its_original():
    sent = to_device(np.arange(3), torch.device("meta"))
    assert on_host(sent).tolist() == [0, 1, 2]
    with pytest.raises(NotImplementedError):
        on_host(sent.add_(1))


@pytest.mark.parametrize("model", ["masked_lm --arch bert_small", "language_modeling --arch llama_small"])
def test_compiling_breaks_no_graph_and_new_batch_shapes_make_none(data, model):
    objective, batch = objective_and_batches(f"{data} --sample-break-mode eos --task {model}")
    backend, graphs = CompileCounter(), []
    torch._dynamo.reset()
    counters.clear()
    with native.use_kernels("plain"):
        expected = objective.eval()(HOST.put(batch(5))).losses["loss"].total
        with use_compiler(backend):
            torch.testing.assert_close(objective(HOST.put(batch(5))).losses["loss"].total, expected)
            for size in (4, 9, 6, 17, 30):
                objective.train()(HOST.put(batch(size))).losses["loss"].total.backward()
                graphs.append(backend.frame_count)
    assert 0 < graphs[0] == graphs[-1] <= 6
    assert not counters["graph_break"]


@pytest.mark.parametrize("model", ["bert_small", "modernbert_small"])
def test_the_counted_flops_are_torchs(data, model):
    objective, batch = objective_and_batches(f"{data} --sample-break-mode eos --task masked_lm --arch {model}")
    with native.use_kernels("plain"), counting_flops() as ours, FlopCounterMode(display=False) as theirs:
        objective.model(**HOST.put(batch(5))["net_input"])
    assert sum(ours) == theirs.get_total_flops()


def test_the_log_has_flops_and_their_share_of_a_known_peak(train, monkeypatch):
    assert (peak_flops_of("NVIDIA H100 80GB HBM3"), peak_flops_of("NVIDIA RTX A1000")) == (989e12, None)
    assert "mfu" not in train("--max-update 1 --no-save").rows()[0]
    monkeypatch.setattr(Device, "peak_flops", 1e9)
    row = train("--max-update 1 --no-save").rows()[0]
    assert row["mfu"] == pytest.approx(100 * row["gflops"]) != 0


def test_the_profile_finds_time_where_it_was_spent_and_changes_no_loss(train, monkeypatch):
    """A sleep lasts at least as long as was asked, so these bounds hold on a machine of any speed."""
    wait_for = Profile.wait_for

    def slowly(batches):
        time.sleep(0.06)
        yield next(batches)

    plain = train("--max-update 8 --no-save")
    monkeypatch.setattr(Profile, "wait_for", lambda self, batches: wait_for(self, slowly(batches)))
    with register_optimizer_step_pre_hook(lambda *_: time.sleep(0.03)):
        watched = train("--max-update 8 --no-save --profile --compile")
    rows = re.findall(r"([\d.]+)% +([\d.,]+) ms  (.*)", watched.err)
    spent = {name: float(milliseconds.replace(",", "")) for _, milliseconds, name in rows}
    total = float(re.search(r"An update takes ([\d.,]+) ms", watched.err)[1].replace(",", ""))
    assert spent["waiting for batches"] >= 59
    assert spent["optimizer and clipping"] >= 29
    assert {"matrix products", "attention"} < spent.keys()
    assert spent["Python and autograd"] > 0  # it is what the others leave, so none of them was counted twice
    for share, _, name in rows:
        assert float(share) == pytest.approx(100 * spent[name] / total, abs=0.2)
    assert plain.rows()[-1]["loss"] == watched.rows()[-1]["loss"]
    assert "--compile changes nothing" in watched.err
    assert "more than 2 updates" in train("--max-update 2 --no-save --profile").err


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--compile --profile", "--fp16", "--optimizer muon"])
def test_on_a_gpu_a_run_follows_the_cpus(data, flags):
    command = f"train {data} --task masked_lm {TINY} --encoder-embed-dim 64 --sample-break-mode eos --max-update 20"
    here = run(command, flags, "--save-dir cpu").rows()[-1]
    there = run(command.replace("--cpu", "--distributed-world-size 1"), flags).rows()[-1]
    assert there["loss"] == pytest.approx(here["loss"], rel=0.02)
    assert Path("checkpoints/checkpoint_last.pt").exists()


def test_batches_that_are_staged_as_tensors_give_the_same_run(train, monkeypatch):
    plain = train("--max-update 3 --no-save").rows()
    monkeypatch.setattr(Device, "stage", Device.put)
    assert [row["loss"] for row in train("--max-update 3 --no-save").rows()] == [row["loss"] for row in plain]
