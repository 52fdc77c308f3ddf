"""`--lora-rank` and `--freeze`: what trains, what it costs, and what becomes of the checkpoints."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmkit
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.merging import merged
from lmkit.kernels.linear import linear, low_rank_linear
from lmkit.kernels.vocabulary_loss import plain_vocabulary_loss, vocabulary_loss
from lmkit.modules.flops import training_cost
from lmkit.modules.lora import add_adapter, add_rows
from support import ROOT, make_data, prose, random_model, randomise, refusal, run, same_weights, saved
from support.ranks import on_ranks

SHORT = "--tokens-per-sample 16 --batch-size 4 --cpu --log-format json --lr-scheduler fixed --lr 0.01"

PLUGIN = """
import dataclasses
from torch import nn
import lmkit

@lmkit.register_model("lora_plain")
class Plain(nn.Module):
    def __init__(self, cfg, task):
        super().__init__()
        self.tokens = nn.Embedding(len(task.dictionary), 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.output = nn.Linear(8, len(task.dictionary))
        self.output.weight = self.tokens.weight

    def forward(self, src_tokens, src_lengths=None):
        return self.output(self.layer(self.tokens(src_tokens))), {}

@lmkit.register_model_transform("lora_gain")
def add_gain(cfg, model):
    model.stack.blocks[0].requires_grad_(False)
    model.stack.norm = nn.Sequential(model.stack.norm, nn.Linear(16, 16))

@dataclasses.dataclass
class OwnFlags:
    lora_rank: int = 1
    freeze: bool = False

@lmkit.register_model_transform("lora_own", dataclass=OwnFlags)
def own_flags(cfg, model):
    model.own = nn.Linear(cfg.lora_rank, 1).requires_grad_(not cfg.freeze)
"""


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    flags = "--task language_modeling --arch llama_small --decoder-kv-heads 2 --dropout 0.1"
    return random_model(data, flags, tmp_path_factory.mktemp("base") / "base.pt")


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "lora_plugin.py"
    path.write_text(PLUGIN)
    return path


@pytest.fixture
def tune(data, base):
    def tune(folder, flags, start=base, updates=3, **how):
        command = f"{SHORT} --max-update {updates} --save-dir {folder} {flags}"
        return run("train", data, "--finetune-from-model", start, command, **how)

    return tune


def weights(path):
    return merged(Checkpoint.read(Path(path, "checkpoint_last.pt") if Path(path).is_dir() else path)).model


def changed(before, after):
    before, after = weights(before), weights(after)
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


def without_numbers(names):
    return {re.sub(r"^stack\.blocks\.\d\.|\.weight$", "", name) for name in names}


@pytest.mark.parametrize("shape", [(40, 12), (3, 12), (2, 5, 12)])
def test_the_kernel_equals_the_merged_layer(shape):
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (20, 12), (20,), (3, 12), (20, 3))]
    x, weight, bias, lora_a, lora_b = inputs
    found, expected = low_rank_linear(*inputs), F.linear(x, weight + lora_b @ lora_a, bias)
    upstream = torch.randn_like(found)
    results = [(out, *torch.autograd.grad(out, inputs, upstream)) for out in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_frozen_layer_keeps_no_input():
    x, kept = torch.randn(40, 12, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        linear(x, torch.randn(20, 12), None)
    assert kept == [20 * 12]


def test_the_vocabulary_loss_takes_the_gradient_of_the_trained_rows_alone():
    hidden, weight, targets = torch.randn(30, 8), torch.randn(20, 8, requires_grad=True), torch.arange(30) % 20
    (found,) = torch.autograd.grad(2 * vocabulary_loss(hidden, weight, None, targets, slice(15, 18)), weight)
    (expected,) = torch.autograd.grad(2 * plain_vocabulary_loss(hidden, weight, None, targets), weight)
    torch.testing.assert_close(found[15:18], expected[15:18])
    assert not found[:15].any() and not found[18:].any()


def test_reading_the_weight_gives_what_calling_the_layer_computes():
    layer, table = nn.Linear(6, 9), nn.Embedding(7, 6)
    add_adapter(layer, "weight", [(4, True), (2, False), (3, True)], rank=2, scale=1.5)
    add_rows([(table, "weight")], range(3, 5))
    randomise(nn.ModuleList([layer, table]))
    x, ids = torch.randn(30, 6), torch.arange(7)[None]
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    torch.testing.assert_close(table(ids)[0], table.weight)
    assert (layer.weight != layer.weight_base).any(1).tolist() == [True] * 4 + [False] * 2 + [True] * 3
    assert (table.weight != table.weight_base).any(1).nonzero().flatten().tolist() == [3, 4]


def test_the_flops_leave_out_gradients_that_are_not_computed():
    model = nn.Sequential(nn.Embedding(9, 4), *(nn.Linear(4, 4) for _ in range(4)))
    assert training_cost(model) == 3
    model[1:].requires_grad_(False)
    assert training_cost(model) == 2
    model[0].requires_grad_(False)
    model[4].requires_grad_(True)
    assert training_cost(model) == 1.5


def test_lora_trains_adapters_alone_and_loads_merged(tune, base, data):
    result = tune("run", "--lora-rank 2")
    layers = ((16, 16), (16, 8), (16, 8), (16, 16), (16, 24), (16, 24), (24, 16))  # q, k, v, out, gate, up, down
    count = 2 * sum(2 * (inputs + outputs) for inputs, outputs in layers)
    assert f"{count:,} of the parameters train" in result.err
    assert sum(state["exp_avg"].numel() for state in saved("run")["training"]["optimizer"]["state"].values()) == count
    assert without_numbers(changed(base, "run")) == {"attention.qkv", "attention.out", "up", "down"}
    name = "stack.blocks.0.attention.qkv.weight"
    assert torch.linalg.matrix_rank(weights("run")[name] - weights(base)[name], atol=1e-5) == 3 * 2

    assert lmkit.load("run").model.state_dict().keys() == weights(base).keys()
    again = run("validate", data, "--path run --log-format json").rows()[-1]
    assert again["loss"] == pytest.approx(result.rows("valid")[-1]["loss"], abs=1e-4)
    assert again["loss"] < run("validate", data, "--path", base, SHORT.partition(" --lr-")[0]).rows()[-1]["loss"]


def test_targets_choose_parts_of_fused_layers(tune, base):
    tune("run", "--lora-rank 2 --lora-targets q,v --lora-targets blocks.1.up --freeze blocks.0")
    before, after = weights(base), weights("run")
    qkv, up = "stack.blocks.1.attention.qkv.weight", "stack.blocks.1.up.weight"
    assert changed(base, "run") == {qkv, up}
    assert (before[qkv] != after[qkv]).any(1).tolist() == [True] * 16 + [False] * 8 + [True] * 8
    assert (before[up] != after[up]).any(1).tolist() == [False] * 24 + [True] * 24


@pytest.mark.parametrize("flags", ["--lora-rank 8 --optimizer muon", "--freeze embeddings,blocks.0"])
def test_a_run_resumes_exactly_and_inherits_its_flags(tune, base, flags):
    tune("whole", flags, updates=4)
    tune("parts", flags + " --checkpoint-activations", updates=2)
    tune("parts", "--optimizer muon" if "muon" in flags else "", updates=4)
    assert same_weights("whole", "parts") and changed(base, "parts")
    assert "is from another run: --lora-rank is" in tune("parts", "--lora-rank 3", updates=5, status=2).err


def test_freezing_names_the_same_projections_as_the_targets(tune, base):
    tune("lora", "--lora-rank 2 --freeze q,up")
    before, after = weights(base), weights("lora")
    qkv, up = "stack.blocks.1.attention.qkv.weight", "stack.blocks.1.up.weight"
    assert (before[qkv] != after[qkv]).any(1).tolist() == [False] * 16 + [True] * 16
    assert (before[up] != after[up]).any(1).tolist() == [True] * 24 + [False] * 24
    assert "new tokens" not in tune("full", "--freeze q,k,v,gate,up,embeddings").err
    assert {"attention.qkv", "up", "down"} & without_numbers(changed(base, "full")) == {"down"}


def test_freezing_keeps_the_named_weights(tune, base):
    tune("run", "--freeze blocks.[0] --freeze '*_norm' --freeze stack.embeddings.*")
    kept = {name for name in weights(base) if re.search(r"blocks\.0|_norm|embeddings", name)}
    if torch.equal(weights(base)["head.weight"], weights(base)["stack.embeddings.tokens.weight"]):
        kept.add("head.weight")
    assert changed(base, "run") == weights(base).keys() - kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze embed", "matches no weight.*stack.embeddings.tokens, stack.blocks.\\*.attention_norm"),
        ("--freeze '*'", "leaves nothing to train.*stack.blocks.\\*.up"),
        ("--lora-rank 2 --freeze stack", "leaves no layer for --lora-rank"),
        ("--lora-rank 2 --lora-targets q_proj", "matches no linear layer. Did you mean q\\?.*attention.q, .*gate"),
        ("--lora-rank 2 --lora-targets all-linear", "Without --lora-targets, all linear layers"),
        ("--lora-rank 2 --lora-targets q v", "commas .* --lora-targets q,v"),
        ("--lora-rank 2 --lora-dropout 0.1", "adapters have no dropout"),
        ("--lora-r 2", "Did you mean --lora-rank"),
        ("--target-modules q_proj", "Did you mean --lora-targets"),
        ("--freeze layers.0", "Did you mean blocks.0"),
        ("--freeze q", "as in --freeze q,k,v"),
        ("--freeze up", "as in --freeze gate,up"),
        ("--lora-alpha 4", "need --lora-rank"),
    ],
)
def test_mistakes_are_explained(tune, flags, message):
    assert re.search(message, tune("run", flags, status=2).err)


def test_a_lora_checkpoint_is_fine_tuned_and_averaged_as_its_merged_model(tune):
    tune("first", "--lora-rank 2")
    run("convert first merged.pt --to lmkit")
    for name, flags in (("full", ""), ("lora", "--lora-rank 3")):
        tune(f"{name}-a", flags, start="first")
        tune(f"{name}-b", flags, start="merged.pt")
        assert same_weights(f"{name}-a", f"{name}-b")
    assert changed("first", "full-a") == weights("first").keys()

    run("convert first lora-a mean.pt --to lmkit --average")
    first, second = weights("first"), weights("lora-a")
    torch.testing.assert_close(saved("mean.pt")["model"], {name: (first[name] + second[name]) / 2 for name in first})
    assert "has no LoRA adapters" in refusal("convert mean.pt adapter --to peft")


def test_the_default_rate_is_higher_and_the_dry_run_counts_less(data, base):
    command = ("train", data, "--finetune-from-model", base, SHORT.partition(" --lr-")[0], "--max-update 1")
    rates, reports = [], []
    for folder, flags in (("full", ""), ("lora", "--lora-rank 1"), ("top", "--freeze embeddings,blocks")):
        reports.append(json.loads(run(*command, flags, "--dry-run").out))
        run(*command, flags, "--save-dir", folder)
        rates.append(saved(folder)["config"]["optimization"]["lr"][0])
    assert rates[2] == rates[0] < rates[1] <= 1e-3
    full, lora, top = (report["memory"] for report in reports)
    assert lora["optimizer state"] == 8 * reports[1]["trained_parameters"] < full["optimizer state"] / 5
    assert lora["loss"] < full["loss"] and top["activations"] < full["activations"]


def test_new_tokens_train_and_the_old_ones_stay(data, base):
    extra = "zebra stripes " * 3 + "\n"
    Path("dict.txt").write_text((data / "dict.txt").read_text() + "zebra 1\nstripes 1\n")
    make_data("grown", prose(30) + extra * 20, flags="--srcdict dict.txt")
    command = ("train grown --finetune-from-model", base, SHORT, "--lora-rank 2 --save-dir")
    assert "stay untrained" not in run(*command, "start --max-update 1 --lr 0 --freeze blocks.0").err
    for rank in (0, 2):
        printed = run(*command, f"frozen{rank} --max-update 1 --freeze embeddings --lora-rank {rank}").err
        assert re.search("new tokens .?zebra stripes.?, which stay untrained", printed)
    run(*command, "parts --max-update 2")
    for folder in ("parts", "whole"):
        run(*command, folder, "--max-update 4")
    assert same_weights("whole", "parts")
    for name in ("stack.embeddings.tokens.weight", "head.weight"):
        moved = (weights("start")[name] != weights("whole")[name]).any(1).tolist()
        assert moved == [False] * len(weights(base)[name]) + [True] * 2


def test_a_plugins_own_model_gets_adapters_even_where_it_reads_weights(tune, data, plugin):
    flags = f"--user-dir {plugin} --task masked_lm --arch lora_plain"
    run("train", data, SHORT, flags, "--max-update 1 --save-dir plain")
    result = tune("run", f"{flags} --lora-rank 2", start="plain")
    layers = ("self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2.")
    assert changed("plain", "run") == {f"layer.{layer}weight" for layer in layers}
    again = run("validate", data, "--path run --log-format json --user-dir", plugin).rows()[-1]
    assert again["loss"] == pytest.approx(result.rows("valid")[-1]["loss"], abs=1e-4)


def test_lora_follows_a_plugins_transform_and_gives_way_to_its_flags(tune, base, plugin):
    flags = f"--user-dir {plugin} --model-transform lora_gain --lora-rank 2"
    tune("start", f"{flags} --lr 0", updates=1)
    tune("run", flags, updates=1)
    tune("run", flags, updates=2)
    moved = changed("start", "run")
    assert {"stack.norm.1.weight", "stack.norm.1.bias", "stack.blocks.1.up.weight"} <= moved
    assert not any(name.startswith(("stack.blocks.0", "stack.norm.0")) for name in moved)

    tune("own", f"--user-dir {plugin} --model-transform lora_own --lora-rank 5 --freeze")
    content = saved("own")
    assert content["model"]["own.weight"].shape == (1, 5) and content["config"]["tuning"]["lora_rank"] == 0


def test_two_ranks_train_as_one_does(data, base):
    common = f"train {data} --finetune-from-model {base} {SHORT} --adam-eps 1e-3"
    cases = {"lora": "--lora-rank 3 --freeze blocks.0", "frozen": "--freeze embeddings,blocks.0"}
    sharded = f"{common} --ddp-backend fully_sharded --checkpoint-activations"
    commands = [f"{common} {cases['lora']} --max-update 3 --save-dir lora-ddp"]
    commands += [f"{sharded} {cases['lora']} --max-update {count} --save-dir lora-sharded" for count in (2, 3)]
    commands += [f"{sharded} {cases['frozen']} --max-update 3 --save-dir frozen-sharded"]
    trouble = f"--user-dir {ROOT}/tests/support/troubled.py --criterion troubled --troubled-rank 1 --fits 1"
    places = ("before", "inside")  # a rank runs out of memory there, and the input of its first block has no gradient
    commands += [
        f"{sharded} {cases['frozen']} {trouble} --trouble memory-{place} --max-update 3 --save-dir frozen-{place}"
        for place in places
    ]
    commands += [f"validate {data} --path lora-sharded --ddp-backend fully_sharded --cpu --log-format json"]
    results = on_ranks(2, *commands)
    assert results[-1].rows()[-1]["loss"] == pytest.approx(results[2].rows("valid")[-1]["loss"], abs=1e-4)
    for name, flags in cases.items():
        run(common, flags, f"--update-freq 2 --max-update 3 --save-dir {name}")
    for folder in ("lora-ddp", "lora-sharded", "frozen-sharded", "frozen-before", "frozen-inside"):
        torch.testing.assert_close(weights(folder), weights(folder.partition("-")[0]), atol=1e-4, rtol=1e-4)
