"""The `causal_*` and `masked_*` architectures: when their recipe applies, how they start, and what they export to."""

import json
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import settings_from
from support import run, same_weights

TASKS = {"masked_lm": "encoder", "language_modeling": "decoder"}


def config(**options):
    return resolve(TRAINING, settings_from({"data": "data", "task": "language_modeling"} | options, "a test")).config()


def train(data, task, *flags):
    sizes = f"--{TASKS[task]}-embed-dim 32 --tokens-per-sample 16 --batch-size 4"
    return run("train", data, f"--task {task} {sizes} --cpu --log-format json", *flags)


def optimizer_of(folder):
    return torch.load(Path(folder, "checkpoint_last.pt"), weights_only=True)["config"]["optimizer"]["_name"]


def test_the_recipe_applies_only_with_its_optimizer_and_gives_way_to_flags():
    default, adamw = config(), config(optimizer="adamw")
    assert (default.names["optimizer"], default.optimizer.adam_betas) == ("muon", (0.6, 0.99))
    assert default.lr_scheduler.warmup_fraction == 0
    assert config(optimizer="muon").optimizer == default.optimizer
    assert config(weight_decay=0.5).optimizer.weight_decay == 0.5
    llama = config(arch="llama_small")
    assert llama.names["optimizer"] == "adamw"
    for section in ("optimizer", "lr_scheduler", "optimization"):
        assert getattr(adamw, section) == getattr(llama, section)
    assert config(arch="llama_small", optimizer="muon").optimizer.adam_lr_scale == 1


def test_a_plugins_choice_of_optimizer_wins_over_the_recipe(data):
    Path("plugin.py").write_text(
        "import lmkit\n"
        "@lmkit.register_task('with_adam', defaults={'optimizer': 'adam'})\n"
        "class WithAdam(lmkit.MaskedLMTask): pass\n"
    )
    run("train", data, "--user-dir plugin.py --task with_adam --tokens-per-sample 16 --max-update 1 --cpu")
    assert optimizer_of("checkpoints") == "adam"


@pytest.mark.parametrize("task", TASKS)
def test_a_run_resumes_with_its_recipe_and_fine_tuning_takes_adamw(data, task):
    for folder, updates in (("whole", 4), ("halves", 2), ("halves", 4)):
        result = train(data, task, f"--total-num-update 4 --max-update {updates} --save-dir {folder}")
        assert "The optimizer is muon, with the recipe of" in result.err
    assert same_weights("whole", "halves")
    assert optimizer_of("halves") == "muon"
    for updates in (1, 2):
        result = train(data, task, f"--finetune-from-model whole --save-dir tuned --max-update {updates}")
        assert optimizer_of("tuned") == "adamw" and "recipe" not in result.err
    assert "recipe" in train(data, task, "--finetune-from-model whole --optimizer muon --max-update 1").err


def test_the_adam_part_of_muon_takes_its_own_rate(data):
    for folder, flags in (("start", "--lr 0"), ("after", "--adam-lr-scale 0")):
        train(data, "language_modeling", f"--max-update 1 --save-dir {folder} {flags}")
    start, after = (lmkit.load(folder).model.state_dict() for folder in ("start", "after"))
    changed = {name.split(".")[-2] for name in start if not torch.equal(start[name], after[name])}
    assert changed == {"qkv", "out", "up", "down"}


@pytest.mark.parametrize(
    ("task", "flags", "offsets"),
    [
        ("masked_lm", "", [-1, 1, -1, 1]),
        ("language_modeling", "", [-1, -2, -1, -3]),
        ("language_modeling", "--decoder-kv-heads 2", [-1, -2, -1, -3]),
    ],
)
def test_a_new_model_reads_its_neighbours(data, task, flags, offsets, monkeypatch):
    train(data, task, f"--{TASKS[task]}-embed-dim 128 --max-update 1 --lr 0", flags)
    model, weights = lmkit.load("checkpoints").model, []

    class Watched(lmkit.Attention):
        def attend(self, queries, keys, values, context):
            weights.append(context.scores(queries, keys).softmax(-1).mean(0))
            return super().attend(queries, keys, values, context)

    model.stack.blocks[0].attention.__class__ = Watched
    model(torch.randint(4, 20, (64, 16), generator=torch.Generator().manual_seed(0)))
    assert weights[0][range(4), 12, torch.tensor(offsets) + 12].min() > 0.2  # an even share would be 0.08


@pytest.mark.parametrize(("task", "model_type"), [("masked_lm", "modernbert"), ("language_modeling", "qwen3")])
def test_transformers_computes_the_same_and_the_export_comes_back(trained, task, model_type):
    transformers = pytest.importorskip("transformers")
    train(trained / "data", task, "--max-update 5")
    run("convert checkpoints/checkpoint_last.pt exported --to huggingface")
    assert json.loads(Path("exported/config.json").read_text())["model_type"] == model_type
    auto = transformers.AutoModelForMaskedLM if task == "masked_lm" else transformers.AutoModelForCausalLM
    tokens = torch.randint(4, 100, (2, 12))
    expected = lmkit.load("checkpoints").model(tokens)[0]
    torch.testing.assert_close(auto.from_pretrained("exported")(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(lmkit.load("exported").model(tokens)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("language_modeling", "--family llama --share-decoder-input-output-embed"),
        ("language_modeling", "--family mistral --sliding-window 4 --decoder-attention-heads 4 --decoder-kv-heads 1"),
        ("language_modeling", "--decoder-head-dim 6 --lr-scheduler cosine --warmup-updates 1"),
        ("language_modeling", "--family gpt2 --decoder-learned-pos --activation-fn gelu"),
        ("masked_lm", "--activation-fn relu --dropout 0.1 --encoder-attention-heads 4"),
        ("masked_lm", "--attention-window 2 --untie-weights-roberta --initialization local --adam-betas 0.9,0.98"),
    ],
)
def test_flags_that_change_the_default_design_train_and_export(trained, task, flags):
    pytest.importorskip("transformers")
    train(trained / "data", task, "--max-update 3", flags)
    run("convert checkpoints/checkpoint_last.pt exported --to huggingface")
    tokens = torch.randint(4, 100, (2, 12))
    ours, exported = (lmkit.load(path).model(tokens)[0] for path in ("checkpoints", "exported"))
    torch.testing.assert_close(exported, ours, atol=1e-4, rtol=1e-4)
