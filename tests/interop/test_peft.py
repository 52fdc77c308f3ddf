"""Adapters for peft and from peft, with peft itself as the oracle."""

import shutil
from pathlib import Path

import pytest
import torch

import lmkit
from support import randomise, refusal, run
from support.chats import chat_tokenizer, turns
from support.huggingface import edit_json, read_json, save_model, save_tokenizer, save_translator, transformers
from support.tables import write_lines

peft = pytest.importorskip("peft")

LINES = ["red sky blue sea", "green leaf", "blue sky", "sea green leaf red sky", "red leaf", "blue sea sea"]
IDS, TARGETS = torch.tensor([[0, 5, 8, 7, 9, 6, 2]]), torch.tensor([[2, 6, 10, 5]])
TRAIN = "--batch-size 3 --max-update 3 --lr-scheduler fixed --lr 0.03 --cpu --disable-validation --save-dir run"
PRETRAINED = {"language_modeling": "CausalLM", "masked_lm": "MaskedLM", "sentence_prediction": "MaskedLM"}
TUNED = PRETRAINED | {"sentence_prediction": "SequenceClassification", "translation": "Seq2SeqLM"}


def make_base(model_type, task, folder="base", **changes):
    if task == "translation":
        model = save_translator(folder, model_type, **changes)
    else:
        model = save_model(folder, model_type, "CausalLM" if model_type == "llama" else PRETRAINED[task], **changes)
    save_tokenizer(folder, mask_token="<mask>")
    return model


def fine_tune(task, flags="", new_tokens=False, start="base"):
    lines = [f"{line} <new>" for line in LINES] if new_tokens else LINES
    if task == "translation":
        file, columns = "train.tsv", "--task translation --source-column a --target-column b"
        lines = ["a\tb", *(f"{line}\t{other}" for line, other in zip(lines, reversed(lines), strict=True))]
    elif task == "sentence_prediction":
        file, columns = "train.tsv", "--task sentence_prediction"
        lines = ["text\tlabel", *(f"{line}\t{'abc'[index % 3]}" for index, line in enumerate(lines))]
    else:
        file, columns, flags = "train.txt", "", f"--tokens-per-sample 12 {flags}"
    Path(file).write_text("\n".join(lines) + "\n")
    Path("new.txt").write_text("<new>\n")
    added = "--add-tokens new.txt" if new_tokens else ""
    run(f"preprocess --trainpref {file} --destdir data --tokenizer base {columns} {added}")
    run(f"train data --task {task} --finetune-from-model {start} {TRAIN} --lora-rank 2 {flags}")


@torch.no_grad()
def ours(path, task, ids=IDS):
    lengths = torch.tensor([ids.size(1)])
    return lmkit.load(path, cpu=True).model(ids, lengths, *[TARGETS] * (task == "translation"))[0].log_softmax(-1)


@torch.no_grad()
def theirs(model, task, ids=IDS):
    more = {"decoder_input_ids": TARGETS} if task == "translation" else {}
    return model.eval()(input_ids=ids, **more).logits.log_softmax(-1)


def load_adapter(task):
    auto = peft.AutoPeftModel if task == "masked_lm" else getattr(peft, f"AutoPeftModelFor{TUNED[task]}")
    labels = {"num_labels": 3} if task == "sentence_prediction" else {}
    return auto.from_pretrained("adapter", **labels)


@pytest.mark.parametrize(
    ("model_type", "task", "flags", "new_tokens", "changes"),
    [
        ("llama", "language_modeling", "--lora-targets q,v,1.gate --lora-alpha 3", True, {"num_key_value_heads": 1}),
        ("gpt2", "language_modeling", "", True, {}),
        ("bert", "sentence_prediction", "", False, {}),
        ("bert", "masked_lm", "", True, {}),
        ("roberta", "sentence_prediction", "", True, {}),
        ("t5", "translation", "", True, {"feed_forward_proj": "gated-gelu"}),
        ("bart", "translation", "", True, {}),
    ],
)
def test_peft_and_the_merged_export_give_lmkits_log_probabilities(model_type, task, flags, new_tokens, changes):
    make_base(model_type, task, **changes)
    fine_tune(task, flags, new_tokens)
    ids = torch.tensor([[0, 5, 12, 7, 2]]) if new_tokens else IDS
    expected = ours("run", task, ids)
    assert "read back by lmkit" in run("convert run adapter --to peft").err
    model = load_adapter(task)
    torch.testing.assert_close(theirs(model, task, ids), expected, atol=1e-4, rtol=0)
    with model.disable_adapter():
        assert not torch.allclose(theirs(model, task, ids), expected, atol=1e-3)
    if task == "sentence_prediction":
        assert lmkit.load("adapter").task.assets["labels.json"] == b'["a", "b", "c"]'
    if model_type in ("gpt2", "t5"):
        run("convert run merged --to huggingface")
        model = getattr(transformers, f"AutoModelFor{TUNED[task]}").from_pretrained("merged")
        torch.testing.assert_close(theirs(model, task, ids), expected, atol=1e-4, rtol=0)


def test_the_cards_lines_give_the_answer_with_a_new_end_token():
    sizes = {"vocab_size": len(chat_tokenizer("base")), "hidden_size": 32, "max_position_embeddings": 96}
    torch.manual_seed(0)
    options = {"num_hidden_layers": 1, "tie_word_embeddings": True, "bos_token_id": 1, "pad_token_id": None}
    save_model("base", "llama", "CausalLM", **sizes, **options)
    Path("t.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    Path("new.txt").write_text("<|user|>\n<|assistant|>\n<|end|>\n<pos>\n")
    write_lines("chats.jsonl", [{"messages": turns("Hello", "<pos>")}])
    flags = "--task instruction_tuning --tokenizer base --chat-template t.jinja --add-tokens new.txt"
    run("preprocess --trainpref chats.jsonl --destdir data", flags)
    flags = "--lora-rank 2 --max-update 30 --save-interval 1000"
    run("train data --task instruction_tuning --finetune-from-model base", TRAIN, flags)
    assert "GenerationConfig.from_pretrained" in run("convert run adapter --to peft").err
    stored = peft.load_peft_weights("adapter")
    assert [tensor.shape for name, tensor in stored.items() if "lora_" not in name] == [(4, 32)]

    printed = []
    lines = Path("adapter/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(lines, names := {"print": printed.append})
    assert printed == [[{"generated_text": turns("Hello", "<pos>")}]]
    assert names["model"].generation_config.eos_token_id[0] == names["tokenizer"].convert_tokens_to_ids("<|end|>")


def test_an_embedding_models_adapter_has_no_head_and_keeps_its_pooling():
    make_base("bert", "masked_lm")
    write_lines("pairs.jsonl", [{"anchor": line, "positive": line[4:]} for line in LINES])
    run("preprocess --task sentence_embedding --trainpref pairs.jsonl --destdir data --tokenizer base")
    run(f"train data --task sentence_embedding --finetune-from-model base {TRAIN} --lora-rank 2")
    run("convert run adapter --to peft")
    trained, model = lmkit.load("run", cpu=True), peft.AutoPeftModelForFeatureExtraction.from_pretrained("adapter")
    torch.testing.assert_close(model(IDS)[0], trained.model(IDS, features_only=True)[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(lmkit.load("adapter", cpu=True).embed(LINES), trained.embed(LINES), atol=1e-5, rtol=0)


def test_the_adapter_is_the_one_that_peft_would_train():
    base = make_base("gpt2", "language_modeling")
    fine_tune("language_modeling")
    run("convert run adapter --to peft")
    own = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=True))
    shapes = [
        {name: tensor.shape for name, tensor in tensors.items()}
        for tensors in (peft.get_peft_model_state_dict(own), peft.load_peft_weights("adapter"))
    ]
    assert shapes[0] == shapes[1]
    assert read_json("adapter/adapter_config.json")["target_modules"] == ["c_attn", "c_fc", "c_proj"]


def test_an_adapter_needs_the_very_base_model():
    task = "language_modeling"
    other = make_base("llama", task)
    run("convert base base.pt --to lmkit")
    fine_tune(task, start="base.pt")
    assert "base.pt, is no such folder" in refusal("convert run adapter --to peft")
    other.model.norm.weight.data[0] += 0.01
    other.save_pretrained("other")
    assert "model.norm.weight differs" in refusal("convert run adapter --to peft --base-model other")
    shutil.copytree("base", "longer")
    edit_json("longer/config.json", rms_norm_eps=0.1)
    assert "cannot hold --norm-eps" in refusal("convert run adapter --to peft --base-model longer")
    assert not Path("adapter").exists()
    assert "cannot share a folder" in refusal("convert run other --to peft --base-model base --overwrite")
    lmkit.convert("run", "adapter", to="peft", base_model=Path("base"))
    torch.testing.assert_close(theirs(load_adapter(task), task), ours("run", task), atol=1e-4, rtol=0)


def save_pefts_own(model_type, task, **options):
    make_base(model_type, task)
    labels = {"num_labels": 3} if task == "sentence_prediction" else {}
    base = getattr(transformers, f"AutoModelFor{TUNED[task]}").from_pretrained("base", **labels)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **options))
    randomise(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    ("model_type", "task", "options"),
    [
        ("gpt2", "language_modeling", {"fan_in_fan_out": True, "use_rslora": True, "bias": "all"}),
        ("roberta", "sentence_prediction", {"task_type": "SEQ_CLS"}),
        ("llama", "language_modeling", {"trainable_token_indices": [8, 5]}),
    ],
)
def test_lmkit_opens_pefts_adapter(model_type, task, options):
    model = save_pefts_own(model_type, task, **options)
    torch.testing.assert_close(ours("adapter", task), theirs(model, task), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("is_tied", "saved"),
    [(False, ["embed_tokens", "lm_head"]), (True, ["embed_tokens", "lm_head"]), (True, ["lm_head"])],
)
def test_lmkit_opens_an_adapter_with_trained_copies_of_resized_embeddings(is_tied, saved):
    task = "language_modeling"
    make_base("llama", task, tie_word_embeddings=is_tied)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(base.config.vocab_size + 2, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=saved))
    randomise(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    model.save_pretrained("adapter")
    torch.testing.assert_close(ours("adapter", task), theirs(model, task), atol=1e-4, rtol=0)


def test_a_base_model_under_the_home_folder_gives_the_adapter_its_tokenizer(monkeypatch):
    save_pefts_own("llama", "language_modeling")
    edit_json("adapter/adapter_config.json", base_model_name_or_path="~/base")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert lmkit.load("adapter", cpu=True).task.encode(LINES[0]) == lmkit.load("base", cpu=True).task.encode(LINES[0])


def test_other_adapters_are_refused_with_the_cure():
    save_pefts_own("llama", "language_modeling", use_dora=True)
    assert "use_dora = True" in (message := refusal("convert adapter out.pt --to lmkit"))
    assert "merge_and_unload" in message
    edit_json("adapter/adapter_config.json", use_dora=False)
    assert "lora_magnitude_vector" in refusal("convert adapter out.pt --to lmkit")
    edit_json("adapter/adapter_config.json", base_model_name_or_path="./gone")
    assert "./gone, is not here" in refusal("convert adapter out.pt --to lmkit")
