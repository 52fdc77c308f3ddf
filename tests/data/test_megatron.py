import collections
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import lmkit
from benchmarks.peers import megatron_module
from lmkit.data.readers import text as text_module
from lmkit.data.storage.indexed_writer import IndexedWriter
from support import FIXTURES, REFERENCE, TINY, make_data, prose, reference_cases, refusal, run, same_weights

pytest.importorskip("tokenizers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, 100))]


def corpus(name="corpus", documents=20, first=5):
    """Every token of a document is its number, counted from `first`."""
    Path("vocab.txt").write_text("\n".join(WORDS))
    with IndexedWriter(Path(name), np.uint16, "megatron") as writer:
        for number in range(documents):
            writer.add(np.full(9, first + number), [2, 3, 4])
            writer.end_documents(writer.count)
    return name


def task(**options):
    return lmkit.LanguageModelingTask.setup(lmkit.LanguageModelingConfig(tokenizer="vocab.txt", **options))


def targets(dataset, **when):
    batch = dataset.batch(np.arange(len(dataset)), when.get("seed", 1), when.get("epoch", 1))
    return [row[row >= 0].tolist() for row in batch["target"]]


WRITTEN_BY_MEGATRON = {case["name"]: case for case in reference_cases("megatron/cases.json")}


def assert_reads_back(prefix, case):
    arrays = lmkit.IndexedArrays(prefix, case["vocab_size"])
    assert [arrays[index].tolist() for index in range(len(arrays))] == case["sequences"]
    assert arrays.document_index.tolist() == case["document_indices"]


def assert_trains_and_writes_nothing_beside(prefix):
    Path("vocab.txt").write_text("\n".join([*WORDS[:5], *map(str, range(50_252))]))
    before = sorted(prefix.parent.iterdir())
    flags = "--tokenizer vocab.txt --task bert_pretraining --split 7,3 --max-update 2"
    assert run("train", prefix, flags, TINY).rows()[-1]["split"] == "valid"
    assert sorted(prefix.parent.iterdir()) == before


@pytest.mark.parametrize("name", WRITTEN_BY_MEGATRON)
def test_megatrons_files_read_back_exactly(name):
    assert_reads_back(REFERENCE / "megatron" / name, WRITTEN_BY_MEGATRON[name])


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_our_bytes_are_megatrons(dtype):
    case = WRITTEN_BY_MEGATRON[dtype]
    with IndexedWriter(Path("ours"), dtype, "megatron") as writer:
        writer.add(np.concatenate(case["sequences"]), list(map(len, case["sequences"])))
        writer.end_documents(case["document_indices"])
    for suffix in (".bin", ".idx"):
        assert Path(f"ours{suffix}").read_bytes() == (REFERENCE / f"megatron/{dtype}{suffix}").read_bytes()


def test_megatrons_files_with_empty_items_train():
    assert_trains_and_writes_nothing_beside(REFERENCE / "megatron/empty_items")


@pytest.mark.shared
def test_the_layouts_of_old_megatron_lm_read_back_and_train():
    cases = json.loads((FIXTURES / "megatron/expected.json").read_text())
    for name in ("old_mmap_uint16_sentence", "old_mmap_int32_sentence", "old_lazy_sentence"):
        assert_reads_back(FIXTURES / "megatron" / name, cases[name])
    assert_trains_and_writes_nothing_beside(FIXTURES / "megatron/old_lazy_sentence")


PROSE = "\n\nDr. Lee ran. He fell!\nSo it goes.\n\n\n他来了。你好吗？\n\nThe end."
DOCUMENTS = [["Dr. Lee ran.", "He fell!", "So it goes."], ["他来了。", "你好吗？"], ["The end."]]


@pytest.mark.megatron
@pytest.mark.parametrize("chunk", [1, 25, 10**6])
@pytest.mark.parametrize("eod", ["", "--append-eod"])
def test_megatron_core_reads_our_sentences_and_documents(eod, chunk, monkeypatch):
    monkeypatch.setattr(text_module, "CHUNK", chunk)
    make_data("data", PROSE, flags=f"--tokenizer char --split-sentences --dataset-impl megatron {eod}")
    theirs, decode = (
        megatron_module("indexed_dataset").IndexedDataset("data/train"),
        lmkit.DataFolder("data").tokenizer().decode,
    )
    expected = [text + "</s>" * bool(eod and text == document[-1]) for document in DOCUMENTS for text in document]
    assert [decode(theirs[index].tolist()) for index in range(len(theirs))] == expected
    assert theirs.document_indices.tolist() == [0, 3, 5, 6]


def test_sentences_keep_their_documents_in_the_usual_format():
    folder = lmkit.DataFolder(make_data("data", PROSE, flags="--tokenizer char --split-sentences"))
    lines, decode = folder.open("train"), folder.tokenizer().decode
    assert [[decode(lines[n][:-1].tolist()) for n in range(*document)] for document in lines.documents()] == DOCUMENTS


def test_a_split_divides_by_document():
    made = task(data=corpus(), split=[80, 15, 5], tokens_per_sample=20, sample_break_mode="complete_doc")
    for name, numbers in {"train": range(5, 21), "valid": range(21, 24), "test": [24]}.items():
        dataset = pickle.loads(pickle.dumps(made.dataset(lmkit.Split(name))))
        assert targets(dataset) == [[number] * 9 for number in numbers]


def test_a_split_without_a_document_is_an_error_with_counts():
    error = refusal("train", corpus(documents=5), "--tokenizer vocab.txt --task masked_lm --split 949,50,1")
    assert "valid none of the 5 documents" in error
    assert "train 5, valid 0, test 0" in error


def test_ids_need_a_tokenizer_that_fits():
    assert "--tokenizer" in refusal("train", corpus(), "--task masked_lm")
    assert "holds the id" in refusal("train", corpus(first=95), "--task masked_lm --tokenizer vocab.txt")


def test_a_damaged_index_is_refused():
    whole = Path(f"{corpus()}.idx").read_bytes()
    for damaged in (whole[:-8], whole[:-8] + bytes(8), whole[:26] + b"\xff" * 8 + whole[34:]):
        Path("corpus.idx").write_bytes(damaged)
        assert "corpus.idx is damaged" in refusal("inspect corpus")


def test_a_blend_follows_its_weights_and_uses_up_a_corpus_before_it_repeats():
    options = {"split": [1], "tokens_per_sample": 9, "sample_break_mode": "complete_doc"}
    made = task(data_path=["3", corpus("small", 4), "1", corpus("large", 36, first=20)], **options)
    seen = []
    for epoch in (1, 2, 3):
        rows = targets(made.dataset(lmkit.Split("train", training=True, epoch=epoch)), epoch=epoch)
        assert collections.Counter(row[0] < 20 for row in rows) == {True: 30, False: 10}
        seen += [row[0] for row in rows]
    assert len({number for number in seen if number >= 20}) == 30
    assert {seen.count(number) for number in range(5, 9)} == {22, 23}


@pytest.mark.parametrize("name", ["masked_lm", "language_modeling", "bert_pretraining"])
def test_every_text_task_trains_resumes_and_validates_on_a_blend(name):
    data = f"--data-path 0.7 {corpus('a')}.bin 0.3 {corpus('b', first=40)} --split 9,1"
    sizes = TINY.replace("encoder", "decoder") if name == "language_modeling" else TINY
    command = f"train {data} --tokenizer vocab.txt --task {name} {sizes} --total-num-update 14"
    loss = run(command, "--max-update 14 --save-dir whole").rows()[-1]["loss"]
    run(command, "--max-update 7")
    run(command, "--max-update 14")
    assert same_weights("whole", "checkpoints")
    Path("vocab.txt").unlink()  # the model brings its tokenizer
    assert run(f"validate {data} --path checkpoints/checkpoint_last.pt --log-format json").rows()[0]["loss"] == loss


def test_data_folders_blend_too(data):
    make_data("other", prose(9, seed=7), flags=f"--tokenizer {data}")
    assert "75% of the blend" in run("train --data-path 1", data, "3 other --task masked_lm --max-update 2", TINY).err
    assert "weight above 0" in refusal("train --data-path other other --task masked_lm --save-dir x")


def test_new_data_under_the_old_path_is_what_is_read():
    before = targets(task(data=corpus(), split=[1]).dataset(lmkit.Split("train")))
    for suffix in (".bin", ".idx"):
        shutil.move(f"{corpus('new', first=50) if suffix == '.bin' else 'new'}{suffix}", f"corpus{suffix}")
    after = targets(task(data="corpus", split=[1]).dataset(lmkit.Split("train")))
    assert np.concatenate(after).tolist() == (np.concatenate(before) + 45).tolist()
    assert sorted(path.name for path in Path().iterdir()) == ["corpus.bin", "corpus.idx", "vocab.txt"]
