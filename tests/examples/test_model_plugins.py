"""The ALiBi, mixture-of-experts and distillation examples compute what their papers say."""

import math

import pytest
import torch

import lmkit
from support import make_data, prose, random_model, refusal, run, saved, spawn

CAUSAL = "--task language_modeling --decoder-embed-dim 16 --tokens-per-sample 16 --batch-size 4 --log-format json"


@pytest.mark.parametrize("name", ["alibi", "mixture_of_experts"])
def test_generation_from_the_cache_is_what_full_passes_give(data, name, capsys):
    handle = lmkit.load(random_model(data, f"--user-dir {name} --task language_modeling --arch {name}"))
    prompts = [[2, 5, 9, 7, 11, 4], [2], [2, 8, 8], [2, 12], [2, 6, 13, 10]]
    generated = handle.generate(prompts, max_new_tokens=20, ignore_eos=True, greedy=True)
    for prompt, ids in zip(prompts, generated, strict=True):
        likeliest = handle.model(ids[None])[0][0].argmax(1)
        assert ids[len(prompt) :].tolist() == likeliest[len(prompt) - 1 : -1].tolist()
        assert len(ids) == len(prompt) + 20
    assert "full pass" not in capsys.readouterr().err


def test_alibi_has_the_papers_slopes_and_no_position_embeddings(data):
    flags = "--user-dir alibi --task language_modeling --arch alibi --decoder-attention-heads 8"
    stack = lmkit.load(random_model(data, flags)).model.stack
    bias = stack.blocks[0].attention.score_bias(torch.tensor([-3, 0]))
    assert (bias.tolist(), stack.spec.positions) == ([[-3 / 2**head, 0] for head in range(1, 9)], "none")


def test_a_layer_without_weights_is_not_dropped_silently(data):
    path = random_model(data, "--user-dir alibi --task language_modeling --arch alibi")
    assert "a plugin's AlibiAttention" in refusal("validate", data, "--arch llama_small --path", path)
    tuned = run("train", data, "--arch llama_small --max-update 1 --batch-size 1 --finetune-from-model", path)
    assert "a plugin's AlibiAttention" in tuned.err


def test_a_save_folder_of_the_plugins_name_does_not_hide_it(data):
    for updates in (1, 2):
        run("train", data, CAUSAL, f"--user-dir alibi --arch alibi --save-dir alibi --max-update {updates}")
    assert saved("alibi")["training"]["progress"]["updates"] == 2


def test_the_balance_loss_of_a_fair_router_is_one_for_each_block(data):
    flags = "--user-dir mixture_of_experts --arch mixture_of_experts --decoder-layers 2 --experts 8 --max-update 1"
    row = run("train", data, CAUSAL, flags, "--experts-per-token 8 --log-interval 1").rows()[0]
    assert row["balance_loss"] * math.log(2) == pytest.approx(2, rel=1e-4)
    assert row["ppl"] == pytest.approx(2 ** row["nll_loss"], rel=1e-4)


def test_a_student_learns_from_its_teacher_alone_and_opens_without_it(trained, causal):
    flags = f"{CAUSAL} --user-dir distillation --criterion distillation --teacher {causal}"
    itself = run("validate", trained / "data", flags.replace("--decoder-embed-dim 16", ""), "--path", causal)
    assert itself.rows()[-1]["teacher_loss"] == pytest.approx(0, abs=1e-4)
    rows = run("train", trained / "data", flags, "--teacher-weight 1 --max-update 60 --log-interval 1").rows()
    assert rows[-1]["nll_loss"] < 0.7 * rows[0]["nll_loss"]
    assert (
        "the cat" in spawn("generate --path checkpoints/checkpoint_last.pt --prompt 'the cat' --max-new-tokens 2").out
    )
    assert lmkit.Checkpoint.read("checkpoints/checkpoint_last.pt").criterion == {}

    make_data("other", prose(20))
    assert "another dictionary" in refusal("train other", flags, "--max-update 1 --save-dir refused")
