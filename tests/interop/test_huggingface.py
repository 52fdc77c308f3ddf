import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from support import make_data, prose, random_model, randomise, refusal, run, saved

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 30,
}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "bert": ("bert", {"intermediate_size": 24, "hidden_act": "gelu_new"}),
    "roberta": (
        "roberta",
        {"intermediate_size": 24, "type_vocab_size": 1, "hidden_act": "relu", "tie_word_embeddings": False},
    ),
    "distilbert": ("distilbert", {"hidden_dim": 24}),
    "modernbert": (
        "modernbert",
        {
            "intermediate_size": 24,
            "local_attention": 6,
            "global_attn_every_n_layers": 2,
            "cls_token_id": 0,
            "sep_token_id": 2,
            "classifier_pooling": "mean",
        },
    ),
    "gpt2": ("gpt2", {"n_inner": 24}),
    "llama": ("llama", {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 6}),
    "llama3": (
        "llama",
        {"intermediate_size": 24, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 20}},
    ),
}
TOKENS = torch.randint(3, 40, (1, 25), generator=torch.Generator().manual_seed(0))
TEXTS = ["the bee makes honey .", "  the cat\tdrinks,  naïve 😀 ", "the owl\r\n\n the cow\n", "", " ", "\n"]


def theirs(name, kind, **changes):
    model_type, options = CONFIGS[name]
    kind = kind or ("CausalLM" if model_type in ("gpt2", "llama") else "MaskedLM")
    auto = getattr(transformers, f"AutoModelFor{kind}" if kind != "Model" else "AutoModel")
    labels = {"num_labels": 3} if kind.endswith("Classification") else {}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | IDS | options | labels | changes)
    model = randomise(auto.from_config(config)).eval()
    model.save_pretrained("theirs")
    return auto, model


@torch.no_grad()
def outputs(model, ids=TOKENS):
    output = model(ids)
    return torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output[0]


@pytest.mark.parametrize("kind", ["", "SequenceClassification", "TokenClassification", "QuestionAnswering"])
@pytest.mark.parametrize("name", CONFIGS)
def test_models_and_heads_come_in_and_go_out(name, kind):
    auto, model = theirs(name, kind)
    torch.testing.assert_close(
        lmkit.load("theirs").log_probs(TOKENS), outputs(model).log_softmax(-1), atol=1e-4, rtol=0
    )
    run("convert theirs ours.pt --to lmkit")
    run("convert ours.pt again --to huggingface")
    torch.testing.assert_close(outputs(auto.from_pretrained("again")), outputs(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert"])
def test_a_bare_encoder_gives_features_and_no_random_probabilities(name):
    _, model = theirs(name, "Model")
    handle = lmkit.load("theirs")
    torch.testing.assert_close(handle.extract_features(TOKENS), outputs(model), atol=1e-4, rtol=0)
    with pytest.raises(lmkit.UserError, match="no head"):
        handle.log_probs(TOKENS)
    run("convert theirs again --to huggingface")


def test_a_pytorch_model_bin_is_loaded_safely():
    _, model = theirs("gpt2", "")
    Path("theirs/model.safetensors").unlink()
    torch.save(model.state_dict(), "theirs/pytorch_model.bin")
    torch.testing.assert_close(
        lmkit.load("theirs").log_probs(TOKENS), outputs(model).log_softmax(-1), atol=1e-4, rtol=0
    )

    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("touched"),)

    torch.save({"weight": Touch()}, "theirs/pytorch_model.bin")
    assert "theirs" in refusal("inspect theirs")
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_parameters"),
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        ("bert", {"model_type": "albert"}, "albert"),
        ("gpt2", {"n_layer": 4}, "lacks the weight"),
    ],
)
def test_what_cannot_come_in_is_named(name, change, message):
    theirs(name, "")
    Path("theirs/config.json").write_text(json.dumps(json.loads(Path("theirs/config.json").read_text()) | change))
    assert message in refusal("inspect theirs")


@pytest.mark.parametrize(
    "tokenizer", ["whitespace", "char", "sentencepiece --vocab-size 90", "sentencepiece --vocab-size 512", "vocab.txt"]
)
@pytest.mark.parametrize("task", ["masked_lm", "language_modeling"])
def test_raw_text_gives_the_same_ids_and_logits_after_export(task, tokenizer):
    Path("vocab.txt").write_text("\n".join(["[UNK]", "the", "bee", "make", "##s", ".", "cat"]))
    make_data("data", prose(99), flags=f"--tokenizer {tokenizer}")
    handle = lmkit.load(random_model("data", f"--task {task}"))
    run("convert random.pt exported --to huggingface")
    auto = transformers.AutoModelForMaskedLM if task == "masked_lm" else transformers.AutoModelForCausalLM
    model, tokenizer = auto.from_pretrained("exported"), transformers.AutoTokenizer.from_pretrained("exported")
    assert type(model).__name__ == ("ModernBertForMaskedLM" if task == "masked_lm" else "Qwen3ForCausalLM")
    config = json.loads(Path("exported/config.json").read_text())
    assert config["global_rope_theta" if task == "masked_lm" else "rope_theta"] == 10000  # for transformers 4
    rng, parts = np.random.default_rng(0), ["the", " ", " ", "\n", "bee", "s", ".", "é", tokenizer.mask_token or "x"]
    for text in TEXTS + ["".join(rng.choice(parts, rng.integers(1, 9))) for _ in range(300)]:
        assert tokenizer.encode(text) == handle.encode(text).tolist(), repr(text)
    if task == "language_modeling":
        prompt, whole = handle.encode("the").tolist(), handle.encode("the bee").tolist()
        assert tokenizer.decode(whole[len(prompt) :]).strip() == "bee"
        assert tokenizer.decode(whole[len(prompt) :]) == " bee" or handle.task.tokenizer.name == "wordpiece"
    ids = handle.encode(TEXTS[1])
    torch.testing.assert_close(outputs(model, ids[None])[0].log_softmax(-1), handle.log_probs(ids), atol=1e-4, rtol=0)


def test_a_given_unigram_model_with_a_frequency_sorted_dictionary():
    import sentencepiece

    Path("text").write_text(prose(300))
    sentencepiece.SentencePieceTrainer.train(input="text", model_prefix="unigram", vocab_size=44, minloglevel=2)
    pieces = sentencepiece.SentencePieceProcessor("unigram.model").encode(prose(300).splitlines(), out_type=str)
    make_data("cut", "".join(" ".join(line) + "\n" for line in pieces))
    make_data("data", prose(99), flags="--tokenizer unigram.model --srcdict cut/dict.txt")
    handle = lmkit.load(random_model("data", "--task masked_lm --arch roberta"))
    run("convert random.pt exported --to huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    for text in [*prose(20, seed=4).splitlines(), " the  <mask> eats\ngrass ."]:
        assert tokenizer.encode(text) == handle.encode(text).tolist()


@pytest.mark.parametrize(
    "flags",
    [
        "masked_lm --arch roberta",
        "masked_lm --arch bert_base",
        "masked_lm --arch distilbert",
        "masked_lm --attention-window 2",
        "language_modeling --arch gpt2 --activation-fn swish",
        "language_modeling --arch transformer_lm_gpt --add-bos-token",
        "language_modeling --arch transformer_lm_gpt3_small",
    ],
)
def test_other_architectures_go_out(data, flags):
    handle = lmkit.load(random_model(data, f"--task {flags}"))
    run("convert random.pt exported --to huggingface")
    auto = transformers.AutoModelForMaskedLM if "masked" in flags else transformers.AutoModelForCausalLM
    ids = handle.encode(TEXTS[0])
    logits = outputs(auto.from_pretrained("exported"), ids[None])[0]
    torch.testing.assert_close(logits.log_softmax(-1), handle.log_probs(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("masked_lm --arch roberta_prenorm", "with --encoder-normalize-before"),
        ("masked_lm --arch roberta --activation-fn relu", "with --activation-fn relu"),
        ("language_modeling --arch transformer_lm", "without --decoder-normalize-before"),
        ("language_modeling --layernorm-embedding", "with --layernorm-embedding"),
    ],
)
def test_what_cannot_go_out_is_named(data, flags, message):
    assert message in refusal("convert", random_model(data, f"--task {flags}"), "exported --to huggingface")
    assert [path.name for path in Path().iterdir() if "random" not in path.name] == []


def test_the_check_catches_a_wrong_export(data, monkeypatch):
    from lmkit.interop.huggingface.decoders import Llama

    config = Llama.config
    monkeypatch.setattr(Llama, "config", lambda *args: config(*args) | {"hidden_act": "relu"})
    model = random_model(data, "--task language_modeling")
    assert "other outputs" in run("convert", model, "exported --to huggingface", status=1).err
    assert not Path("exported").exists()


def test_trained_defaults_give_the_same_results_in_pipelines(trained, causal):
    run("convert", trained / "checkpoint_last.pt", "masked --to huggingface")
    text = "the bee makes <mask> at night ."
    ours, found = (
        lmkit.load(trained / "checkpoint_last.pt").fill_mask(text, 2),
        transformers.pipeline("fill-mask", "masked")(text),
    )
    assert [(guess.token, guess.text) for guess in ours] == [
        (each["token_str"], each["sequence"]) for each in found[:2]
    ]
    assert ours[0].probability == pytest.approx(found[0]["score"], abs=1e-4)
    run("convert", causal, "causal --to huggingface")
    (found,) = transformers.pipeline("text-generation", "causal")("the owl", do_sample=False, max_new_tokens=20)
    assert found["generated_text"] == lmkit.load(causal).generate("the owl") == lmkit.load("causal").generate("the owl")
    assert "--overwrite" in refusal("convert", causal, "masked --to huggingface")


def test_an_exported_model_comes_back_for_its_own_data(trained, causal):
    run("convert", causal, "exported --to huggingface")
    command = ("validate", trained / "data", "--log-format json --cpu --path")
    assert run(*command, "exported").rows()[0]["loss"] == pytest.approx(
        run(*command, causal).rows()[0]["loss"], abs=1e-5
    )


@pytest.mark.parametrize("flags", ["masked_lm --arch roberta", "language_modeling --arch gpt2"])
def test_fine_tuning_grows_the_vocabulary_and_the_positions(data, flags):
    before = lmkit.load(random_model(data, f"--task {flags}"))
    Path("dict.txt").write_text((data / "dict.txt").read_text() + "novel 1\nwords 1\n")
    make_data("more", "novel words\n" + prose(40), flags="--srcdict dict.txt")
    result = run("train more --finetune-from-model random.pt --tokens-per-sample 200 --max-update 1 --lr 0 --cpu")
    assert "Resized: stack.embeddings.tokens.weight" in result.err
    after, text = lmkit.load("checkpoints/checkpoint_last.pt"), "the <mask> drinks milk"
    torch.testing.assert_close(after.extract_features(text), before.extract_features(text))
    assert after.log_probs("novel " * 190).size(1) == len(before.dictionary) + 2
    assert saved("checkpoints")["config"]["model"]["_name"] == flags.split()[-1]
