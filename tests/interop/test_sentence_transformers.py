"""Models of sentence-transformers give its vectors in lmkit, and exports give lmkit's there."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from support import SHARED, make_data, prose, randomise, refusal, run
from support.huggingface import edit_json, read_json, save_tokenizer, tiny_config, transformers

sentence_transformers = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["red sky", "", "green leaf blue sea " * 5, "RED sea red", "sky"]
TRAIN = "train data --max-update 2 --lr 0.01 --warmup-updates 0 --disable-validation --cpu --save-dir run"


def save(model_type="bert", pooling="mean", after=(), **options):
    randomise(transformers.AutoModel.from_config(tiny_config(model_type)), std=0.4).save_pretrained("base")
    save_tokenizer("base")
    parts = [modules.Transformer("base", max_seq_length=12), modules.Pooling(16, pooling), *after]
    sentence_transformers.SentenceTransformer(modules=parts, **options).save("model", create_model_card=False)


def theirs(folder, texts=TEXTS):
    return sentence_transformers.SentenceTransformer(folder, device="cpu").encode(texts, convert_to_tensor=True)


def assert_close(first, second):
    torch.testing.assert_close(torch.as_tensor(first), second, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("model_type", "pooling"), [("bert", "cls"), ("distilbert", "max"), ("llama", "lasttoken")])
def test_a_folder_gives_the_same_vectors_before_and_after_an_export(model_type, pooling):
    save(model_type, pooling)
    expected = theirs("model")
    assert_close(lmkit.load("model").embed(TEXTS), expected)
    run("convert model out --to huggingface")
    assert_close(theirs("out"), expected)


def test_dense_layers_and_the_prompt_survive_training():
    dense = [modules.Dense(16, 8), modules.Dense(8, 6, False, torch.nn.Identity()), modules.Normalize()]
    save(after=dense, prompts={"query": "blue ", "document": "sea "}, default_prompt_name="query")
    edit_json("model/sentence_bert_config.json", do_lower_case=True)
    Path("lines.txt").write_text("".join(f"{text}\n" for text in TEXTS))
    before = theirs("model")
    assert "1 of 5 texts are longer than 12" in run("predict lines.txt --path model --output out.npy").err
    assert_close(np.load("out.npy"), before)
    run("preprocess --task sentence_embedding --trainpref lines.txt --tokenizer model --destdir data")
    run(TRAIN, "--task sentence_embedding --finetune-from-model model")
    after = lmkit.load("run/checkpoint_last.pt").embed(TEXTS)
    assert (after - before).abs().max() > 1e-3
    run("convert model out --to huggingface")
    run("convert run/checkpoint_last.pt out --to huggingface --overwrite")
    assert_close(theirs("out"), after)
    assert read_json("out/config_sentence_transformers.json")["prompts"]["document"] == "sea "
    longer = lmkit.load("out", tokens_per_sample=30).embed(TEXTS)
    assert ((longer - after).abs().amax(1) > 1e-4).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("arch", ["bert_small --encoder", "gpt2 --decoder"])
def test_a_model_from_scratch_loads_in_sentence_transformers(arch):
    Path("lines.txt").write_text(prose(8))
    run("preprocess --task sentence_embedding --trainpref lines.txt --destdir data")
    name, side = arch.split()
    sizes = f"{side}-layers 1 {side}-embed-dim 16 {side}-attention-heads 2 --tokens-per-sample 10"
    run(TRAIN, f"--task sentence_embedding --arch {name} {sizes} --normalize-embeddings")
    run("convert run/checkpoint_last.pt out --to huggingface")
    texts = prose(6, seed=1).splitlines()
    assert_close(lmkit.load("run/checkpoint_last.pt").embed(texts), theirs("out", texts))


def test_what_lmkit_cannot_compute_is_refused_by_name_and_the_encoder_still_serves():
    save(after=[modules.Dense(16, 8)])
    Path("lines.txt").write_text("red sky\n")
    layer_norm = {"path": "3_LayerNorm", "type": "sentence_transformers.models.LayerNorm"}
    for name, change, cause in (
        ("modules.json", lambda content: [*content, layer_norm], "LayerNorm"),
        ("modules.json", lambda content: [1], "damaged"),
        ("1_Pooling/config.json", lambda content: content | {"pooling_mode": ["mean", "max"]}, "mean + max"),
        ("2_Dense/config.json", lambda content: content | {"activation_function": "os.system"}, "os.system"),
        ("2_Dense/config.json", lambda content: content | {"use_residual": True}, "use_residual"),
    ):
        original = read_json("model", name)
        Path("model", name).write_text(json.dumps(change(original)))
        assert cause in refusal("predict lines.txt --path model")
        assert lmkit.load("model").extract_features("red sky").shape == (4, 16)
        Path("model", name).write_text(json.dumps(original))
    make_data("data", "red sky green leaf\n" * 4, flags="--tokenizer model")
    run(TRAIN, "--finetune-from-model model")
    task = lmkit.Checkpoint.read("run/checkpoint_last.pt").config["task"]
    assert (task["_name"], task["tokens_per_sample"]) == ("masked_lm", 40)


@pytest.mark.hub
@pytest.mark.shared
def test_a_published_model_gives_the_same_vectors():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = (SHARED / "data/text/enwiki/valid.txt").read_text(encoding="utf-8").splitlines()[:4]
    assert_close(lmkit.load(f"hf:{name}").embed(texts), theirs(name, texts))
