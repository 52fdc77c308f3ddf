import collections
from pathlib import Path

import pytest
import torch

import lmkit
from support import make_data, random_model, refusal, run, start


@pytest.fixture(scope="module")
def model(causal):
    return lmkit.load(causal)


@pytest.mark.parametrize(
    "arch", ["llama_small --decoder-kv-heads 2", "gpt2", "transformer_lm --decoder-input-dim 8 --decoder-output-dim 12"]
)
def test_a_cached_batch_equals_recomputing_each_prompt(data, arch):
    model = lmkit.load(random_model(data, f"--task language_modeling --arch {arch}"))
    prompts = [[2], [2, 5, 9, 6, 7, 11], [2, 8, 4]]
    for prompt, made in zip(prompts, model.generate(prompts, max_new_tokens=12, ignore_eos=True), strict=True):
        assert made[len(prompt) :].tolist() == model.log_probs(made[:-1]).argmax(1)[len(prompt) - 1 :].tolist()
        assert len(made) == len(prompt) + 12


def test_it_continues_what_it_has_learnt_and_stops_at_the_end_of_a_line(model):
    text = model.generate("the bee")
    assert (text.startswith("the bee makes honey"), text.endswith(" ."), "\n" in text) == (True, True, False)
    prompts = ["the bee", "the owl hunts mice at night", "the cow eats grass every", ""]
    assert model.generate(prompts) == [model.generate(prompt) for prompt in prompts]
    assert (model.generate("the", max_new_tokens=0), model.generate([])) == ("the", [])


def test_it_goes_on_past_the_models_positions(model):
    lines = model.generate("the", max_new_tokens=150, ignore_eos=True).split("\n")
    assert len(lines) > 8
    assert all(line.startswith("the ") for line in lines[:-1])


def test_a_seed_repeats_and_streaming_changes_nothing(model):
    how = {"temperature": 2.0, "max_new_tokens": 30, "ignore_eos": True}
    text = model.generate("the", seed=1, **how)
    assert text == "the" + "".join(model.stream("the", seed=1, **how)) == model.generate(["the", "a"], seed=1, **how)[0]
    assert text != model.generate("the", seed=2, **how)


def test_streaming_never_splits_a_character():
    make_data("data", "é\n" * 50 + "abc " * 9999, flags="--tokenizer sentencepiece --vocab-size 512")
    model = lmkit.load(random_model("data", "--task language_modeling"))
    how = {"sampling": True, "seed": 1, "max_new_tokens": 80, "ignore_eos": True}
    assert "".join(model.stream(**how)) == model.generate(**how)


@pytest.mark.parametrize(
    "how", [{"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 4, "top_p": 0.6, "temperature": 2}]
)
def test_samples_follow_the_filtered_distribution(model, how):
    chances = (model.log_probs("the")[-1] / how.get("temperature", 1)).softmax(0)
    ranked = chances.sort(descending=True)
    kept = ranked.values[: how.get("top_k")] / ranked.values[: how.get("top_k")].sum()
    kept = kept[: int((kept.cumsum(0) < how.get("top_p", 2)).sum()) + 1]
    expected = dict(zip(ranked.indices.tolist(), (kept / kept.sum()).tolist(), strict=False))
    drawn = model.generate([model.encode("the")] * 2000, max_new_tokens=1, seed=0, **how)
    counts = collections.Counter(int(ids[-1]) for ids in drawn)
    assert counts.keys() <= expected.keys()
    assert {token: counts[token] / 2000 for token in expected} == pytest.approx(expected, abs=0.035)


def test_a_subclass_with_its_own_forward_is_not_bypassed(causal):
    class Stubborn(lmkit.Decoder):
        def forward(self, **inputs):
            return super().forward(**inputs)[0] + 99 * (torch.arange(self.stack.spec.vocab_size) == 7), {}

    model = lmkit.load(causal)
    model.model.__class__ = Stubborn
    assert model.generate([2], max_new_tokens=3).tolist() == [2, 7, 7, 7]


def test_the_command(model, causal):
    Path("prompts.txt").write_text("the bee\r\nthe owl\n")
    expected = model.generate(["the bee", "the owl"])
    assert run("generate --input prompts.txt --path", causal).out.splitlines() == expected
    assert run("generate", causal, "--prompt 'the bee' --prompt 'the owl' --stream").out.splitlines() == expected
    sampling = ("generate", causal, "--prompt the --num-samples 5 --top-p 0.99 --seed 3 --log-format json")
    assert run(*sampling).rows() == run(*sampling, "--batch-size 2").rows()
    assert len({row["text"] for row in run(*sampling).rows()}) > 1


@pytest.mark.parametrize("flags", ["", "--interactive"])
def test_prompts_from_standard_input(model, causal, flags):
    out, _ = start("generate", causal, flags, stdin=-1).communicate("the bee\nthe owl\n")
    assert out.splitlines() == model.generate(["the bee", "the owl"])


def test_mistakes(model, causal, trained):
    Path("prompts.txt").write_text("the\n" + "the " * 40)
    assert "prompts.txt, line 2 has" in refusal("generate --input prompts.txt", causal)
    assert "fill_mask" in refusal("generate --prompt a", trained / "checkpoint_last.pt")
    assert "at most 1" in refusal("generate --prompt a --top-p 2", causal)
    with pytest.raises(lmkit.UserError, match="Did you mean temperature"):
        model.generate("the", temprature=1)
    with pytest.raises(lmkit.UserError, match="masked"):
        model.fill_mask("the <mask>")
