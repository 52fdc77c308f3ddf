"""Under FSDP2 a rank holds only its slices, and still makes the run of one process."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lmkit
from lmkit.cli.arguments import Arguments
from lmkit.cli.train import LINE
from lmkit.data.datasets.base import make_batch
from lmkit.distributed import sharded
from lmkit.distributed.device import HOST, Device
from lmkit.distributed.group import Group
from lmkit.training.launch import Origin, prepare, starting_objective
from lmkit.training.parallelize import build_for_ranks
from support import ROOT, TINY, refusal, run, spawn, words
from support.ranks import on_ranks

SHARDED, HYBRID = "--ddp-backend fully_sharded", "--ddp-backend hybrid_sharded --ranks-per-replica 2"
UNUSUAL = f"--user-dir {ROOT}/tests/support/unusual.py"
# Wide enough that the matrices are deferred, and not divisible by 4. A large epsilon keeps rounding small.
MODEL = "--encoder-layers 2 --encoder-embed-dim 130 --encoder-attention-heads 1 --encoder-ffn-embed-dim 257"
STEADY = "--lr 0.01 --warmup-updates 0 --adam-eps 1e-3 --total-num-update 9 --log-interval 1 --clip-norm 0.1"


def assert_same_run(first, second):
    weights = [lmkit.Checkpoint.read(Path(folder, "checkpoint_last.pt")).model for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    ends = [json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-2]) for folder in (first, second)]
    assert ends[1]["gnorm"] == pytest.approx(ends[0]["gnorm"], rel=1e-3)


def test_full_and_hybrid_sharding_start_resume_and_fine_tune_as_one_process(data):
    train = f"train {data} --task masked_lm {TINY} {MODEL} {STEADY} --dropout 0.1 --batch-size 1 --update-freq"
    run(train, "8 --max-update 2 --save-dir half")
    run(train, "8 --max-update 5 --save-dir whole")
    run(train, "8 --max-update 2 --save-dir tuned --finetune-from-model half")
    shutil.copytree("half", "from-file")
    results = on_ranks(
        4,
        f"{train} 2 {SHARDED} --max-update 2 --save-dir full",
        f"{train} 2 {HYBRID} --max-update 2 --save-dir tuned-hybrid --finetune-from-model full",
        f"{train} 2 {HYBRID} --max-update 5 --save-dir full",
        f"{train} 2 {HYBRID} --max-update 2 --save-dir hybrid",
        f"{train} 2 {SHARDED} --max-update 5 --save-dir hybrid",
        f"{train} 2 {HYBRID} --max-update 5 --save-dir from-file",
        f"validate {data} --path full/checkpoint_last.pt {HYBRID} --log-format json",
    )
    assert "meta device" not in results[0].err
    for folder in ("full", "hybrid", "from-file"):
        assert_same_run("whole", folder)
    assert_same_run("tuned", "tuned-hybrid")
    assert results[-1].rows()[0]["loss"] == pytest.approx(results[2].rows()[-1]["loss"], rel=1e-5)


def test_unusual_models_and_criterions_train_and_say_what_they_cost(data):
    train = (
        f"train {data} --task masked_lm {UNUSUAL} {STEADY} --tokens-per-sample 16 --batch-size 4 --max-update 3 --cpu"
    )
    cases = {"twice": "--criterion twice --encoder-embed-dim 16", "numpy": "--arch through_numpy"}
    results = on_ranks(2, *(f"{train} {flags} {SHARDED} --save-dir sharded-{name}" for name, flags in cases.items()))
    assert "cannot be built on the meta device" in results[0].err
    assert "shard_units()" in results[0].err
    for name, flags in cases.items():
        run(train, flags, f"--update-freq 2 --save-dir {name}")
        assert_same_run(name, f"sharded-{name}")
    failed = spawn(train, cases["twice"], SHARDED, "--fits 2 --distributed-world-size 2", status=1)
    assert "Rank 1 ran out of memory" in failed.err


class WholeWeights(TorchDispatchMode):
    """Watches every tensor that has the shape of a block's whole matrix, in any precision."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.seen = shapes, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tuple(tensor.shape) in self.shapes:
                self.seen[StorageWeakRef(tensor.untyped_storage())] = tensor.numel() * tensor.element_size()
        return result

    def alive(self):
        storages = ((torch.UntypedStorage._new_with_weak_ptr(ref.cdata), size) for ref, size in self.seen.items())
        return sum(storage is not None and storage.nbytes() >= size for storage, size in storages)


@pytest.mark.parametrize("has_policy", [True, False])
def test_no_whole_weight_outlives_its_blocks_pass_on_8_ranks_in_bf16(data, monkeypatch, has_policy):
    if not has_policy:  # a planted fault, which shows that the watch sees autocast's copies
        policy = sharded.MixedPrecisionPolicy
        monkeypatch.setattr(sharded, "MixedPrecisionPolicy", lambda *_, **__: policy(cast_forward_inputs=False))
    flags = words(
        data, "--task masked_lm", TINY, MODEL, "--encoder-layers 6 --encoder-embed-dim 136 --encoder-ffn-embed-dim 264"
    )
    origin = Origin(None, None, None)
    cfg, task, _ = prepare(Arguments(LINE, flags).settings(), origin)
    objective = build_for_ranks(lambda: starting_objective(cfg, task, origin), None, is_deferred=True)
    blocks = objective.model.stack.blocks
    watch = WholeWeights({(408, 136), (528, 136), (136, 264)})
    assert watch.shapes <= {tuple(weight.shape) for weight in blocks[0].parameters()}
    monkeypatch.setattr(Group, "highest", lambda self, *numbers: list(numbers))
    shard, real_at_once = sharded.fully_shard, []

    def counting(unit, **how):
        real_at_once.append(sum(type(p) is torch.nn.Parameter and p.shape in watch.shapes for p in blocks.parameters()))
        return shard(unit, **how)

    monkeypatch.setattr(sharded, "fully_shard", counting)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        with watch:
            replica = sharded.FullySharded(objective, Device(HOST.place, torch.bfloat16), Group(0, 8))
            after_blocks = []
            for block in blocks:
                block.register_forward_hook(lambda *_: after_blocks.append(watch.alive()))
            batch = make_batch(task.dataset(lmkit.Split("train")), torch.arange(4).numpy(), 1, 1)
            replica.run(batch, lambda scores: scores.losses["loss"].total, is_last=True)
            gc.collect()
            after_backward = watch.alive()
    finally:
        dist.destroy_process_group()
    assert max(real_at_once) == 3  # of 18 in the model
    assert (after_blocks, after_backward) == ([0] * 6 if has_policy else [3, 6, 9, 12, 15, 18], 0)


def test_the_flags_of_hybrid_sharding_are_checked(data):
    train = f"train {data} --task masked_lm {TINY}"
    assert "is for --ddp-backend hybrid_sharded" in refusal(train, "--ranks-per-replica 2")
    assert "does not divide" in refusal(train, HYBRID, "--distributed-world-size 3 --dry-run")


def test_a_dry_run_gives_the_runs_own_numbers_and_writes_nothing(train):
    flags = "--max-epoch 3 --update-freq 2 --log-interval 1"
    (report,) = train(flags, "--dry-run").rows()
    assert list(Path().iterdir()) == []
    real = train(flags)
    assert f"has {report['parameters']:,} parameters" in real.err
    assert report["updates"] == real.rows()[-1]["num_updates"]
    assert report["tokens_per_update"] == pytest.approx(real.rows()[0]["ntokens"], rel=0.05)


def test_a_dry_run_counts_the_scores_of_a_plugins_attention(train):
    flags = f"--user-dir {ROOT}/tests/support/extensions.py --tokens-per-sample 256 --batch-size 1 --dry-run"
    fused, own = (train(flags, "--encoder-attention-heads 4", arch) for arch in ("", "--arch sigmoid_attention"))
    added = own.rows()[0]["memory"]["activations"] - fused.rows()[0]["memory"]["activations"]
    assert (added > 4 * 256 * 256 * 4, "rough guess" in own.err, "rough guess" in fused.err) == (True, True, False)


def test_a_dry_run_plans_a_model_that_this_machine_could_not_hold(train):
    sizes = "--arch modernbert_small --encoder-layers 400 --encoder-embed-dim 8192 --encoder-attention-heads 64"
    (report,) = train(sizes, "--dry-run --distributed-world-size 512", SHARDED).rows()
    assert report["parameters"] > 2e11
    assert report["memory"]["optimizer state"] == pytest.approx(8 * report["parameters"] / 512, rel=1e-6)
