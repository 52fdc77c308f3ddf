"""Mistral, Qwen2 and Qwen3, on random weights, against transformers."""

import json
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.interop.base import import_weights
from lmkit.registry import HUGGINGFACE_FAMILIES
from support import make_data, prose, refusal, run
from support.huggingface import edit_json, read_json, save_model, tokenizers, transformers
from support.rehearsal import Case, assert_close, on_another_device, with_autocast

ROWS = 272  # more than the tokenizer has, as in Qwen's published models
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 200, "vocab_size": ROWS}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MODELS = {
    "qwen2": QWEN_WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": QWEN_WINDOW | {"head_dim": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 4, "head_dim": 8},
    "ministral": {"sliding_window": 3, "head_dim": 4, "layer_types": ["full_attention", "sliding_attention"]},
}
TOKENS = torch.randint(3, 250, (2, 60), generator=torch.Generator().manual_seed(0))  # more than a tile of 48 queries


def save_byte_tokenizer(folder):
    """Like Qwen's, it has no start token and puts nothing around a text."""
    symbols = ["<|im_start|>", "<|endoftext|>", "<|im_end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    transformers.Qwen2Tokenizer(vocabulary, [], unk_token=None, eos_token="<|im_end|>").save_pretrained(folder)


def save(model_type, kind="CausalLM", **changes):
    return save_model("theirs", model_type, kind, **SIZES | MODELS[model_type] | changes)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", MODELS)
def test_outputs_gradients_and_generation_beyond_the_window(model_type):
    theirs, ours = save(model_type), lmkit.load("theirs")
    expected = theirs(TOKENS).logits.log_softmax(-1)
    close(ours.log_probs(TOKENS), expected)

    expected.mean().backward()
    ours.model.requires_grad_()(src_tokens=TOKENS)[0].log_softmax(-1).mean().backward()
    family = HUGGINGFACE_FAMILIES[model_type].target("theirs")
    links = family.links(family.options(theirs.config), "CausalLM")
    gradients, _ = import_weights({name: each.grad for name, each in theirs.named_parameters()}, links)
    close({name: each.grad for name, each in ours.model.named_parameters()}, gradients)

    prompts = [TOKENS[0, :2], TOKENS[1, :9]]  # one is shorter than the window, and one longer
    for search, their_search in (({}, {}), ({"beam": 3}, {"num_beams": 3})):
        for prompt, found in zip(prompts, ours.generate(prompts, max_new_tokens=10, **search), strict=True):
            assert found.tolist() == theirs.generate(prompt[None], max_new_tokens=10, **their_search)[0].tolist()


@pytest.mark.parametrize("model_type", MODELS)
def test_a_round_trip_keeps_the_model_type_and_the_weights(model_type):
    theirs = save(model_type)
    save_byte_tokenizer("theirs")
    run("convert theirs again --to huggingface")
    again = transformers.AutoModelForCausalLM.from_pretrained("again")
    assert type(again) is type(theirs)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert torch.equal(again(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("qwen2", "SequenceClassification"), ("qwen3", "QuestionAnswering"), ("qwen3", "TokenClassification"),
     ("mistral", "QuestionAnswering"), ("ministral", "QuestionAnswering")],
)  # fmt: skip
def test_heads(model_type, kind):
    theirs = save(model_type, kind)
    run("convert theirs again --to huggingface")  # which compares lmkit's outputs with those of the export
    assert torch.equal(type(theirs).from_pretrained("again")(TOKENS)[0], theirs(TOKENS)[0])


@pytest.mark.parametrize(
    ("model_type", "keys", "window"),
    [("qwen2", {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 1, "use_mrope": False}, None),
     ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}, None),
     ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, 4),
     ("mistral", {"sliding_window": None}, None), ("mistral", {"sliding_window": 1}, 1)],
)  # fmt: skip
def test_configs_as_transformers_4_wrote_them(model_type, keys, window):
    save(model_type)
    config = read_json("theirs/config.json")
    old = {key: value for key, value in config.items() if key not in ("layer_types", "rope_parameters", "dtype")}
    old |= keys | {"rope_theta": 50.0, "rope_scaling": None, "torch_dtype": "float32"}
    Path("theirs/config.json").write_text(json.dumps(old))
    expected = transformers.AutoModelForCausalLM.from_pretrained("theirs")(TOKENS).logits.log_softmax(-1)
    close(lmkit.load("theirs").log_probs(TOKENS), expected)
    run("convert theirs again --to huggingface")
    again = read_json("again/config.json")
    assert (again["model_type"], again["sliding_window"], again["rope_theta"]) == (model_type, window, 50.0)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [("qwen3", {"attention_bias": True}), ("qwen2", {"use_sliding_window": False}), ("mistral", {"sliding_window": 0}),
     ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}),
     ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}})],
)  # fmt: skip
def test_what_cannot_be_followed_is_refused_by_name(model_type, change):
    save(model_type)
    edit_json("theirs/config.json", **change)
    assert next(iter(change)) in refusal("inspect theirs")


def test_a_qwen_is_fine_tuned_and_exported_with_its_spare_embeddings():
    save("qwen2")
    save_byte_tokenizer("theirs")
    make_data("data", prose(8), flags="--tokenizer theirs")
    run("train data --task language_modeling --finetune-from-model theirs --tokens-per-sample 32 --max-update 1 --cpu")
    run("convert checkpoints again --to huggingface")
    again = transformers.AutoModelForCausalLM.from_pretrained("again")
    assert (again.config.model_type, again.config.vocab_size) == ("qwen2", ROWS)
    close(lmkit.load("checkpoints").log_probs(TOKENS), again(TOKENS).logits.log_softmax(-1))


def test_a_window_in_a_model_from_scratch_is_exported_or_refused(data):
    train = f"train {data} --task language_modeling --tokens-per-sample 16 --max-update 1 --cpu --sliding-window 3"
    sizes = "--decoder-layers 2 --decoder-embed-dim 16 --decoder-attention-heads 2 --batch-size 2"
    for arch, model_type in (("llama_small", "mistral"), ("causal_small", "qwen3")):
        run(train, sizes, f"--arch {arch} --save-dir {arch}")
        run(f"convert {arch} {model_type} --to huggingface")
        config = read_json(f"{model_type}/config.json")
        assert (config["model_type"], config["sliding_window"]) == (model_type, 3)
    run(train, sizes, "--arch gpt2 --save-dir gpt2")
    for kind in ("huggingface", "fairseq"):
        assert "--sliding-window 3" in refusal("convert gpt2 other --to", kind)
    run(train, sizes, "--family qwen2 --save-dir qwen2")
    assert "--family qwen3" in refusal("convert qwen2 other --to huggingface")
    assert "layers are 0 to 1" in refusal(train, sizes, "--full-attention-layers 2")


def test_the_ways_of_a_gpu_give_the_same_results(data):
    flags = f"{data} --task language_modeling --family qwen3 --sliding-window 3 --full-attention-layers 1"
    sizes = "--decoder-embed-dim 16 --decoder-attention-heads 2 --decoder-kv-heads 1 --tokens-per-sample 16"
    case = Case("qwen3", f"{flags} {sizes} --batch-size 8", None).draw_weights()
    expected = case.results("reference", "--cpu")
    with on_another_device() as updates:
        assert_close(case, case.results("device"), expected, tolerance=1e-3)
    assert {wait.kind for waits in updates for wait in waits} == {"event"}
    with with_autocast():
        assert_close(case, case.results("bf16", "--cpu --bf16"), expected, tolerance=0.05, share=0.7)
