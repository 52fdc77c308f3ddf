"""Training, scoring and predicting with token_classification, beside transformers' pipeline."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.data.datasets.base import make_batch
from lmkit.tasks.base import Split
from lmkit.tasks.token_classification.task import TokenClassificationConfig, TokenClassificationTask
from support import randomise, refusal, run, saved
from support.tables import write_lines

TASK = "--task token_classification"
SMALL = "--encoder-layers 1 --encoder-embed-dim 32 --batch-size 8 --lr 1e-2 --cpu --log-format json"
NAMES = {"Ann": "B-PER", "Bob": "B-PER", "New York": "B-LOC I-LOC", "U.S.": "B-LOC"}
NAMES |= dict.fromkeys(("sees", "likes", "in", ",", "(", ")"), "O")
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def sentences(count, length=5):
    rng = random.Random(0)
    drawn = [rng.choices(list(NAMES), k=length) for _ in range(count)]
    return [{"words": " ".join(each).split(), "tags": " ".join(map(NAMES.get, each)).split()} for each in drawn]


def preprocess(rows, folder, flags="", split="valid"):
    write_lines(f"{folder}.jsonl", rows)
    return run("preprocess", TASK, f"--{split}pref {folder}.jsonl --destdir {folder}", flags)


def validate(folder, model, flags=""):
    return run("validate", folder, "--cpu --log-format json --path", model, flags).rows()[-1]


def predict(text, model, flags=""):
    Path("input.txt").write_text(text, "utf-8")
    return run("predict input.txt --cpu --path", model, flags).rows()


def spans(row):
    return [(entity["text"], entity["label"], entity["start"], entity["end"]) for entity in row["entities"]]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A model that has learned the tag of each word."""
    folder = tmp_path_factory.mktemp("tagger")
    preprocess(sentences(64), folder / "data", f"--trainpref {folder}/data.jsonl")
    row = run("train", folder / "data", TASK, SMALL, "--max-epoch 5 --save-dir", folder).rows("valid")[-1]
    assert row["best_f1"] == 100
    return folder / "checkpoint_last.pt"


def test_raw_text_gives_entities_with_offsets(tagger):
    first, empty, last = predict("  Ann sees (New  York), U.S. likes Bob\n\nin Bob,Ann\n", tagger)
    assert spans(first) == [
        ("Ann", "PER", 2, 5),
        ("New  York", "LOC", 12, 21),
        ("U.S.", "LOC", 24, 28),
        ("Bob", "PER", 35, 38),
    ]
    assert (empty["line"], empty["entities"]) == (2, [])
    assert (last["words"], last["tags"]) == (["in", "Bob", ",", "Ann"], ["O", "B-PER", "O", "B-PER"])
    assert all(0.5 < entity["score"] <= 1 for entity in last["entities"])


def test_columns_give_tags_whether_or_not_they_have_any(tagger):
    untagged = predict("New\nYork\n\nsees\nAnn\n", tagger)
    assert [row["tags"] for row in untagged] == [["B-LOC", "I-LOC"], ["O", "B-PER"]]
    assert predict("New O\nYork B-new\n\nsees O\nAnn O\n", tagger) == untagged
    assert list(lmkit.predict("input.txt", path=tagger, cpu=True)) == untagged


def test_a_tag_that_training_lacks_is_a_miss(tagger):
    preprocess(
        [{"words": ["Ann", "sees", "Bob", "in"], "tags": ["B-PER", "B-new", "B-PER", "O"]}],
        "new",
        f"--tokenizer {tagger}",
    )
    row = validate("new", tagger)
    assert [row[name] for name in ("precision", "recall", "f1", "accuracy")] == pytest.approx(
        [100, 200 / 3, 80, 75], abs=1e-3
    )
    assert validate("new", tagger, "--tag-map new=O")["f1"] == 100


def test_the_datas_tags_are_mapped_to_the_models(tagger):
    tags = ["B-place", "E-place", "O", "S-person"]
    preprocess([{"words": ["New", "York", "sees", "Bob"], "tags": tags}], "other", f"--tokenizer {tagger}")
    assert "as in --tag-map person=" in refusal("validate other --cpu --path", tagger)
    row = validate("other", tagger, "--tag-map person=PER,place=loc")
    assert (row["f1"], row["accuracy"]) == (100, 100)


def test_a_long_sentence_is_scored_and_predicted_whole(tagger):
    (long,) = sentences(1, length=100)
    preprocess([long | {"tags": [*long["tags"][:-1], "B-new"]}], "long", f"--tokenizer {tagger}")
    accuracy = validate("long", tagger, "--tokens-per-sample 9")["accuracy"]
    assert accuracy == pytest.approx(100 - 100 / len(long["words"]), abs=1e-3)
    (row,) = predict(" ".join(long["words"]), tagger, "--tokens-per-sample 9")
    assert row["tags"] == long["tags"]


@pytest.mark.parametrize(("longest", "overlap"), [(8, 0), (8, 128), (13, 3), (512, 128)])
def test_each_word_is_in_one_window_at_its_first_token(longest, overlap):
    rng = random.Random(1)
    rows = [["abc"[tag] + "x" * rng.choice([0, 0, 2, 30]) for tag in rng.choices(range(3), k=n)] for n in range(20)]
    tagged = [{"words": words, "tags": [word[0] for word in words]} for words in rows]
    preprocess(tagged, "data", "--tokenizer char", split="train")
    cfg = TokenClassificationConfig(data="data", tokens_per_sample=longest, doc_stride=overlap)
    task = TokenClassificationTask.setup(cfg)
    dataset = task.load_dataset(Split("train", training=True))
    batch = make_batch(dataset, np.arange(len(dataset)), 1, 1)
    assert batch["net_input"]["src_lengths"].max() <= longest
    is_word = batch["target"] >= 0
    tokens = np.take_along_axis(batch["net_input"]["src_tokens"], batch["positions"], 1)[is_word]
    expected = [word[0] for words in rows for word in words]
    assert (
        [task.dictionary[token] for token in tokens] == [task.tagset[n] for n in batch["target"][is_word]] == expected
    )


def test_parts_of_speech_are_judged_by_accuracy_and_a_causal_model_learns_them():
    rows = [
        row | {"tags": ["NAME" if word[0].isupper() else "OTHER" for word in row["words"]]} for row in sentences(64)
    ]
    preprocess(rows, "data", "--trainpref data.jsonl")
    flags = SMALL.replace("encoder", "decoder")
    row = run("train data --arch llama_small", TASK, flags).rows("valid")[-1]
    assert (row["best_accuracy"], "f1" in row) == (100, False)
    (found,) = predict("New York sees\n", "checkpoints/checkpoint_best.pt")
    assert spans(found) == [("New", "NAME", 0, 3), ("York", "NAME", 4, 8), ("sees", "OTHER", 9, 13)]


def test_fine_tuning_keeps_a_taggers_classes_only_if_it_has_all_of_the_datas(tagger):
    for tag, expected in (("B-PER", ["O", "B-LOC", "I-LOC", "B-PER"]), ("B-new", ["O", "B-new"])):
        preprocess([{"words": ["Ann", "in"], "tags": [tag, "O"]}], tag, f"--tokenizer {tagger}", split="train")
        run(f"train {tag} --max-update 1 --disable-validation --cpu --save-dir {tag}.run --finetune-from-model", tagger)
        assert lmkit.load(f"{tag}.run/checkpoint_last.pt").task.tagset == expected


TEXTS = ["Anns sees (New York), U.S.: Bob's sees!", "Zoë  likes 北京 in NewYork-Bobs.", "sees"]


def assert_as_the_pipeline(model, folder, texts):
    transformers = pytest.importorskip("transformers")
    pipeline = transformers.pipeline("token-classification", folder, aggregation_strategy="first", device="cpu")
    rows = predict("".join(f"{text}\n" for text in texts), model)
    for row, expected in zip(rows, pipeline(texts), strict=True):
        assert [span[1:] for span in spans(row)] == [(e["entity_group"], e["start"], e["end"]) for e in expected]
        assert [e["score"] for e in row["entities"]] == pytest.approx([e["score"] for e in expected], abs=1e-4)
    assert sum(len(row["entities"]) for row in rows) > 4


@pytest.fixture
def their_tagger():
    transformers = pytest.importorskip("transformers")
    vocabulary = "[PAD] [UNK] [CLS] [SEP] [MASK] Ann Bob New York ##York ##s see like in U S s . , ( ) ' 北"
    indices = {token: index for index, token in enumerate(vocabulary.split())}
    transformers.BertTokenizer(vocab=indices, do_lower_case=False).save_pretrained("theirs")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(indices), id2label=dict(enumerate(TAGS)), **sizes)
    randomise(transformers.BertForTokenClassification(config), std=0.4).save_pretrained("theirs")
    return "theirs"


def test_an_import_and_an_export_predict_as_the_pipeline(their_tagger):
    assert_as_the_pipeline(their_tagger, their_tagger, TEXTS)
    preprocess(sentences(8), "data", "--tokenizer theirs --trainpref data.jsonl")
    run("train data --finetune-from-model theirs --max-update 1 --cpu")
    assert "space before a word" not in run("convert checkpoints/checkpoint_last.pt out --to huggingface").err
    assert "`O`, `B-PER`, `I-PER`, `B-LOC`, `I-LOC`." in Path("out/README.md").read_text()
    assert list(json.loads(Path("out/config.json").read_text())["id2label"].values()) == TAGS
    assert_as_the_pipeline("checkpoints/checkpoint_last.pt", "out", TEXTS)


def test_an_export_warns_of_tokens_that_are_a_space():
    pytest.importorskip("transformers")
    preprocess(sentences(8), "data", "--tokenizer sentencepiece --vocab-size 32", split="train")
    run("train data", TASK, SMALL, "--max-update 1 --disable-validation")
    assert "space before a word" in run("convert checkpoints/checkpoint_last.pt out --to huggingface").err


def test_a_save_folder_lends_its_tokenizer(tagger):
    preprocess(sentences(1), "data", f"--tokenizer {tagger.parent}")
    assert lmkit.DataFolder("data").tokenizer().dictionary.symbols == lmkit.load(tagger).task.dictionary.symbols


def test_a_missing_split_is_reported_without_side_arrays():
    preprocess(sentences(8), "data", split="train")
    assert "It has: train." in (message := refusal("train data", TASK, SMALL)) and "train.firsts" not in message


def test_the_tag_map_may_be_a_dict(tagger):
    renamed = [row | {"tags": [tag.replace("PER", "a, b") for tag in row["tags"]]} for row in sentences(8)]
    preprocess(renamed, "data", f"--tokenizer {tagger}")
    assert lmkit.validate("data", path=tagger, cpu=True, tag_map={"a, b": "PER"})["f1"] == 100


def test_a_tagger_that_an_earlier_release_converted_still_opens(their_tagger):
    run("convert theirs new.pt --to lmkit")
    content = saved("new.pt")
    content["config"]["task"] = {"_name": "masked_lm", "tokens_per_sample": 512}
    torch.save(content, "old.pt")
    assert torch.equal(lmkit.load("old.pt").log_probs("Ann sees"), lmkit.load("new.pt").log_probs("Ann sees"))
    assert predict(TEXTS[0], "old.pt", TASK) == predict(TEXTS[0], "new.pt")
