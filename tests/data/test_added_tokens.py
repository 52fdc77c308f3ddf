"""`lmkit-preprocess --add-tokens`, and the models that are fine-tuned on such data."""

from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.data.tokenizers.added import add_tokens
from support import TINY, make_data, prose, refusal, run, same_weights, saved
from support.huggingface import WORDS, save_model, save_tokenizer, save_translator, transformers

TEXT = "red sky sea <new> leaf\nblue <new> sky sea\n"
FROZEN = "--max-update 1 --lr 1e-12 --tokens-per-sample 16 --cpu --disable-validation"
EMBEDDINGS = "stack.embeddings.tokens.weight"


def symbols(text, folder="data"):
    tokenizer = lmkit.DataFolder(folder).tokenizer()
    return [tokenizer.dictionary[index] for index in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("model_type", "task", "changes"),
    [
        ("bert", "masked_lm", {}),
        ("llama", "language_modeling", {"tie_word_embeddings": False, "vocab_size": len(WORDS) + 1}),
        ("gpt2", "language_modeling", {"vocab_size": len(WORDS) + 4}),
    ],
)
def test_a_hugging_face_model_gets_rows_for_the_tokens_and_exports_them(model_type, task, changes):
    model = save_model("theirs", model_type, "MaskedLM" if task == "masked_lm" else "CausalLM", **changes)
    save_tokenizer("theirs", mask_token="<mask>")
    make_data("data", TEXT, flags="--tokenizer theirs --add-tokens 'sky sea' red <new>")
    theirs = transformers.AutoTokenizer.from_pretrained("theirs")
    theirs.add_tokens(["sky sea", "<new>"])
    expected = theirs.encode(TEXT, add_special_tokens=False)
    assert lmkit.DataFolder("data").tokenizer().encode(TEXT) == expected

    assert "New symbols: sky sea, <new>." in run(f"train data --task {task} --finetune-from-model theirs", FROZEN).err
    weights, output = saved("checkpoints")["model"], model.get_output_embeddings()
    before = {EMBEDDINGS: model.get_input_embeddings().weight, "head.weight": output.weight, "head.bias": output.bias}
    for name, old in before.items():
        if old is not None:
            new_rows = torch.stack([old[[WORDS.index("sky"), WORDS.index("sea")]].mean(0), old.mean(0)])
            torch.testing.assert_close(weights[name], torch.cat([old[: len(WORDS)], new_rows, old[len(WORDS) + 2 :]]))

    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert transformers.AutoTokenizer.from_pretrained("out").encode(TEXT, add_special_tokens=False) == expected
    assert lmkit.load("out").task.tokenizer.encode(TEXT) == expected


def test_an_encoder_decoder_gets_the_tokens_on_both_sides():
    save_translator("theirs", "bart")
    save_tokenizer("theirs")
    for language in "ab":
        Path(f"pairs.{language}").write_text(TEXT)
    run("preprocess -s a -t b --trainpref pairs --destdir data --tokenizer theirs --add-tokens <new>")
    run("train data --task translation --finetune-from-model theirs --max-update 1 --cpu --disable-validation")
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert transformers.AutoTokenizer.from_pretrained("out").encode("<new>") == [0, len(WORDS), 2]


@pytest.mark.parametrize(
    ("flags", "tokens", "text"),
    [
        ("", ["zebra", "<new>"], "the zebra <new> ."),
        ("--tokenizer char", ["Z", "字"], "the Z字."),
        ("--tokenizer sentencepiece --vocab-size 60", ["catcow", "<dog>", "owl cat"], "catcow the<dog>s owl cat ."),
        ("--tokenizer vocab.txt", ["CatCow", "<dog>"], "the catcow<dog> ."),
    ],
)
def test_lmkits_own_models_get_the_tokens_and_resume(flags, tokens, text):
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(prose(30).split()))]))
    make_data("old", prose(30), flags=flags)
    run("train old --task masked_lm --max-update 1 --disable-validation --save-dir base", TINY)
    Path("tokens.txt").write_bytes(("\ufeff" + "\r\n".join(tokens) + "\r\n\r\n").encode())
    make_data("data", f"{text}\n" * 9, flags="--tokenizer base/checkpoint_last.pt --add-tokens tokens.txt")
    assert {token.replace(" ", "\u2581") for token in tokens} <= set(symbols(text))
    assert symbols(prose(1).strip()) == symbols(prose(1).strip(), "old")

    train = "train data --task masked_lm --finetune-from-model base/checkpoint_last.pt --lr-scheduler fixed --cpu"
    run(train, "--max-update 2 --save-dir whole --disable-validation")
    run(train, "--max-update 1 --disable-validation")
    run(train, "--max-update 2 --disable-validation")
    assert same_weights("whole", "checkpoints")
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    ours, theirs = lmkit.load("checkpoints/checkpoint_last.pt").task, transformers.AutoTokenizer.from_pretrained("out")
    for line in (text, *tokens):
        assert theirs.encode(line) == ours.encode(line)


def test_a_special_token_is_not_normalized():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nuser\n")
    old = lmkit.DataFolder(make_data("data", "user\n", flags="--tokenizer vocab.txt")).tokenizer()
    assert add_tokens(old, ["USER"]) is old
    assert add_tokens(old, ["<User>"], special=True).encode("<User> <user>") == [5, 1, 4, 1]
    assert len(old.dictionary) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--add-tokens 'new york'", "cannot be one token"),
        ("--tokenizer char --add-tokens ab", "cannot be one token"),
        ("--tokenizer vocab.txt --add-tokens DNA dna", "alike"),
        ("--add-tokens ' '", "blank"),
        ("--add-tokens missing.txt", "does not exist"),
        ("--add-tokens counts.tsv", "line 1"),
        ("--add-tokens word vocab.txt", "one file"),
    ],
)
def test_tokens_that_cannot_be_added_are_refused(flags, message):
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nred\n")
    Path("counts.tsv").write_text("word\t3\n")
    Path("text").write_text(TEXT)
    assert message in refusal("preprocess --trainpref text --destdir data", flags)


def test_data_that_builds_no_tokenizer_refuses_the_flag():
    make_data("part", TEXT)
    assert "Drop --add-tokens" in refusal("preprocess --join part --destdir data --add-tokens word")
    assert not Path("data/dict.txt").exists()
