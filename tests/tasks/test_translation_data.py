"""Preprocessing pairs of texts, from parallel files and from tables."""

import csv
import gzip
import hashlib
import json
import lzma
import shutil
from pathlib import Path

import pytest

import lmkit
from lmkit.data.storage.parallel import ParallelFolder
from lmkit.ownership import is_input, tracking_inputs
from lmkit.tasks.base import Split
from lmkit.tasks.translation.task import TranslationConfig, TranslationTask
from support import REFERENCE, ROOT, SHARED, fairseq, reference_cases, refusal, run
from support.pairs import make_pairs, sentence_pairs, stored, write_parallel
from support.tables import write_lines

PAIRS = [*sentence_pairs(12), ('ER SAGT "JA, GUT" .', 'he says "yes, good" .')]
PREPROCESS = "preprocess -s de -t en --destdir data --trainpref train"


def task_of(data, **options):
    return TranslationTask.setup(TranslationConfig(data=str(data), **options))


def texts_of(data, split="train", **options):
    task = task_of(data, **options)
    sources, targets = task.pairs(Split(split))
    return [
        (task.source_tokenizer.decode(sources[index][:-1].tolist()), task.decode(targets[index].tolist()))
        for index in range(len(sources))
    ]


@pytest.mark.parametrize("case", reference_cases("parallel/cases.json"), ids=lambda case: case["flags"])
def test_the_files_are_fairseqs(case):
    shutil.copytree(REFERENCE / "parallel", ".", dirs_exist_ok=True)
    run("preprocess --destdir data", case["flags"])
    ours = {name: content for name, content in stored("data").items() if ".references." not in name}
    assert {name: hashlib.sha256(content).hexdigest()[:12] for name, content in ours.items()} == case["files"]


@pytest.mark.fairseq
@pytest.mark.shared
def test_multi30k_gives_fairseqs_bytes():
    prefix = SHARED / "data/translation/multi30k/train"
    for language in ("de", "en"):
        Path(f"train.{language}").write_bytes(lzma.decompress(Path(f"{prefix}.{language}.xz").read_bytes()))
    fairseq("fairseq-preprocess", "-s de -t en --trainpref train --destdir theirs --thresholdtgt 2")
    run("preprocess -s de -t en --destdir ours --thresholdtgt 2 --workers 2 --trainpref", prefix)
    assert stored("ours") == stored("theirs")


@pytest.mark.parametrize("tokenizer", ["whitespace", "sentencepiece --vocab-size 90"])
def test_files_as_people_save_them_give_the_same_data(tokenizer):
    make_pairs("plain", PAIRS, flags=f"--tokenizer {tokenizer}")
    german, english = (Path(f"plain.train.{language}").read_text() for language in ("de", "en"))
    Path("train.de.gz").write_bytes(gzip.compress(german.replace("\n", "\r\n").encode("utf-8-sig")))
    Path("train.en.xz").write_bytes(lzma.compress(english.removesuffix("\n").encode("utf-16")))
    run(PREPROCESS, "--validpref train --tokenizer", tokenizer)
    assert stored("data") == stored("plain")


def test_sentencepiece_is_joint_unless_told_otherwise_and_whitespace_is_separate():
    for flags, is_joint in {
        "--tokenizer sentencepiece": True,
        "--tokenizer sentencepiece --no-joined-dictionary": False,
        "": False,
        "--tokenizer char --joined-dictionary": True,
    }.items():
        task = task_of(make_pairs("data", PAIRS, flags=f"{flags} --overwrite"))
        assert (task.source_dictionary is task.dictionary) == is_joint
        assert texts_of("data") == PAIRS
        assert all(map(any, (task.dictionary.counts, task.source_dictionary.counts)))


def test_vocab_size_limits_both_languages():
    task = task_of(make_pairs("data", PAIRS, flags="--vocab-size 16"))
    assert len(task.source_dictionary) == len(task.dictionary) == 16


def test_unequal_files_are_refused_with_both_counts():
    write_parallel("train", PAIRS)
    Path("train.en").write_text("one\rtwo\n\n")
    message = refusal(PREPROCESS)
    assert "train.de has 13 lines, and train.en has 3" in message
    assert "train.en has carriage returns" in message
    assert not list(Path().glob("data/*"))
    Path("train.en").write_text(Path("train.de").read_text() + "\n \n")
    assert "train.en has only blank lines after line 13" in refusal(PREPROCESS)


def test_concatenated_files_are_checked_one_by_one():
    for name, german, english in (("a", "1\n2\n", "1\n"), ("b", "3\n", "2\n3\n")):
        Path(f"{name}.de").write_text(german)
        Path(f"{name}.en").write_text(english)
    assert "a.de has 2 lines, and a.en has 1" in refusal("preprocess -s de -t en --trainpref a,b")


def test_lines_are_never_taken_for_records_or_split():
    pairs = [('{"text": "a"}', "x\u2028y"), ("b\x85c", '{"text": 1}')]
    write_parallel("train", pairs, ("json", "csv"))
    run("preprocess -s json -t csv --trainpref train --destdir data --tokenizer char")
    assert texts_of("data") == pairs


def test_empty_lines_are_counted_and_stored():
    write_parallel("train", [("A", "a"), (" \t", "b"), ("C", ""), ("D", "")])
    printed = run(PREPROCESS, "--tokenizer char").err
    assert "2 x an empty target:\n    train.en, line 3" in printed
    assert "1 x an empty source:\n    train.de, line 2" in printed
    assert texts_of("data") == [("A", "a"), ("", "b"), ("C", ""), ("D", "")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-s de -t fr --trainpref train", "train.fr does not exist"),
        ("-s de -t en --trainpref trian", "trian.de does not exist"),
        ("-s de -t en --trainpref train.de", "the prefix that both files share: train"),
        ("-s de --trainpref train", "needs a --target-lang"),
        ("-t en --trainpref train", "needs a --source-lang"),
        ("-s de -t de --trainpref train", "different names"),
        ("-s ../de -t en --trainpref train", "only letters"),
        ("-s de -t en", "nothing to read"),
        ("-s de -t en --trainpref train --encoding-errors skip", "would shift the lines"),
        ("-s de -t en --trainpref train --split-sentences", "does not apply to pairs"),
        ("-s de -t en --trainpref train --tokenizer sentencepiece --nwordstgt 9", "whitespace and char"),
        ("-s de -t en --trainpref train --joined-dictionary --srcdict a --tgtdict b", "not both"),
        ("-s de -t en --trainpref train --tokenizer other.pt --vocab-size 9", "Remove --vocab-size"),
        ("--task translation --trainpref train.de --nwordstgt 9", "--source-lang and --target-lang"),
    ],
)
def test_mistakes_are_named(flags, expected):
    write_parallel("train", PAIRS)
    assert expected in refusal("preprocess", flags)


def test_without_languages_the_task_reads_one_language_as_in_fairseq():
    write_parallel("train", PAIRS)
    run("preprocess --trainpref train.en --destdir plain")
    run("preprocess --task translation --only-source --trainpref train.en --destdir data")
    assert stored("data") == stored("plain")


def test_a_folder_takes_further_splits_and_languages_and_keeps_its_dictionaries():
    make_pairs("data", PAIRS, flags="--tokenizer sentencepiece --vocab-size 90 --no-joined-dictionary")
    before = stored("data")
    write_parallel("test", PAIRS[:3])
    run("preprocess -s en -t de --testpref test --destdir data --tokenizer data")
    assert texts_of("data", "test", source_lang="de", target_lang="en") == PAIRS[:3]
    write_parallel("more", PAIRS[:2], ("pt-BR", "zh_CN"))
    run("preprocess -s pt-BR -t zh_CN --trainpref more --destdir data")
    assert before.items() < stored("data").items()
    assert texts_of("data", source_lang="pt-BR") == PAIRS[:2]
    assert texts_of("data", source_lang="de", target_lang="en") == PAIRS
    assert "Say which to use" in refusal("train data")

    assert "another dictionary" in refusal("preprocess -s de -t en --trainpref test --destdir data")
    assert "already holds pairs" in refusal("preprocess --trainpref test.en --destdir data")
    Path("data/notes.txt").write_text("mine")
    run("preprocess --trainpref test.en --destdir data --overwrite")
    assert set(stored("data")) == {"dict.txt", "train.bin", "train.idx", "notes.txt"}


def test_a_split_can_be_added_to_fairseqs_own_folder():
    shutil.copytree(REFERENCE / "translation/data", "data")
    theirs = stored("data")
    test = "preprocess -s de -t en --destdir data --tokenizer data --testpref"
    assert "test.de-en.de.bin" in refusal(test, REFERENCE / "translation/valid")
    for path in Path("data").glob("test.*"):
        path.unlink()
    run(test, REFERENCE / "translation/test")
    assert theirs.items() < stored("data").items()
    assert "dict.de.txt" in refusal(
        "preprocess -s de -t en --destdir data --overwrite --trainpref", write_parallel("x", PAIRS)
    )


def test_a_stored_folder_of_version_2_opens():
    folder = ROOT / "tests/release/pairs-2"
    assert texts_of(folder, "valid", source_prefix="") == [("zwei ziegen", "two goats"), ("ein boot", "a boat")]
    task = task_of(folder)
    assert task.pairs(Split("valid")).targets.raw(1) == ["a boat", "one boat"]
    assert task.cfg.source_prefix == "ein "


@pytest.mark.parametrize("prefix", ["iso: ", "iso:"])
@pytest.mark.parametrize("tokenizer", ["char", "whitespace", "sentencepiece --vocab-size 90"])
def test_a_source_has_the_ids_of_the_prefix_and_its_text_together(tokenizer, prefix):
    make_pairs("data", PAIRS, flags=f"--tokenizer {tokenizer} --source-prefix '{prefix}'")
    write_csv("test.csv", [("de", "en"), *PAIRS])
    run("preprocess -s de -t en --testpref test.csv --destdir data --tokenizer data")
    task = task_of("data")
    expected = [[*task.source_tokenizer.encode(prefix + source), task.dictionary.eos] for source, _ in PAIRS]
    assert not any(task.source_dictionary.unk in ids for ids in expected)
    assert [task.encode(source) for source, _ in PAIRS] == expected
    for split in ("train", "test"):
        sources = task.pairs(Split(split)).sources
        assert [sources[index].tolist() for index in range(len(PAIRS))] == expected


def test_a_later_prefix_is_exact_or_refused_and_its_unknown_symbols_get_a_warning():
    for tokenizer in ("char", "sentencepiece", "whitespace"):
        task = task_of(make_pairs(tokenizer, PAIRS, flags=f"--tokenizer {tokenizer}"), source_prefix="THE ")
        assert task.pairs(Split("train")).sources[0].tolist() == task.encode(PAIRS[0][0])
    assert "end the prefix with a space" in refusal("inspect whitespace --task translation --source-prefix THE")
    assert "becomes <unk>" in run("inspect char --task translation --source-prefix '# '").err
    again = "preprocess -s de -t en --trainpref char.train --tokenizer char/ --destdir again --source-prefix '# '"
    assert "becomes <unk>" in run(again).err


def test_a_table_with_unusual_columns_is_not_read_as_one_language():
    write_csv("dates.csv", [("ID", "Raw Date", "ISO date"), ("a", "1.2.1999", "1999-02-01")], ";")
    for name in ("dates.csv", "d*.csv"):
        assert "has: 'ID', 'Raw Date', 'ISO date'" in refusal("preprocess --task translation --trainpref", name)
    Path("bad.jsonl").write_text('{"src": "a", "tgt": "b",}')
    assert "is not valid JSON" in refusal("preprocess --task translation --trainpref bad.jsonl --source-prefix a")
    write_csv("prose.csv", [("id", "text"), ("a", "the cat")])
    assert "train: 1 lines" in run("preprocess --task translation --trainpref prose.csv").err


def test_a_changed_dictionary_is_noticed():
    path = make_pairs("data", PAIRS) / "dict.de.txt"
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    with pytest.raises(lmkit.UserError, match=r"dict\.de\.txt is not the dictionary"):
        ParallelFolder("data").source_tokenizer()


def test_tasks_on_one_language_say_what_the_folder_holds():
    assert "--task translation" in refusal("inspect", make_pairs("data", PAIRS), "--task masked_lm")
    make_pairs("joint", PAIRS, flags="--joined-dictionary")
    assert "--task translation" in refusal("inspect joint --task masked_lm")
    run("preprocess --trainpref joint.train.en --tokenizer joint --destdir text")
    assert Path("text/dict.txt").read_bytes() == Path("joint/dict.en.txt").read_bytes()
    assert "holds no pairs" in refusal("inspect text --task translation")


def write_csv(name, rows, delimiter=","):
    with Path(name).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)


def test_tables_give_the_data_of_parallel_files():
    import pyarrow.parquet

    expected = stored(make_pairs("plain", PAIRS))
    nested = [{"id": 7, "translation": {"en": english, "fr": "non", "de": german}} for german, english in PAIRS]
    write_lines("nested.jsonl", nested)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(nested), "nested.parquet")
    write_csv("named.csv", [("EN", "DE"), *(pair[::-1] for pair in PAIRS)], ";")
    write_csv("bare.tsv", PAIRS, "\t")
    write_lines("usual.jsonl", [{"src": german, "tgt": english} for german, english in PAIRS])
    for name, flags in [
        ("nested.jsonl", "-s de -t en"),
        ("nested.jsonl", "--task translation --source-column translation.de --target-column translation.en"),
        ("nested.parquet", "--source-column de --target-column en"),
        ("named.csv", "-s de -t en"),
        ("bare.tsv", "-s de -t en --no-header"),
        ("usual.jsonl", "-s de -t en"),
    ]:
        run(f"preprocess --trainpref {name} --validpref {name} --destdir data --overwrite", flags)
        assert stored("data") == expected, name


def test_lists_are_sentences_in_a_source_and_references_in_a_target():
    rows = [{"source": ["A b.", " C d.\n"], "target": ["first one", "second"]}, {"source": "E\nf", "target": ["x"]}]
    write_lines("pairs.jsonl", [*rows, {"source": None, "target": []}])
    write_lines("test.jsonl", [{"source": "G"}])
    command = "preprocess --task translation --trainpref pairs.jsonl --validpref pairs.jsonl --tokenizer char"
    printed = run(command, "--destdir data --testpref test.jsonl").err
    assert "target has lists, which are read as references" in printed
    assert "1 x an empty source:\n    pairs.jsonl, line 3" in printed
    assert texts_of("data") == [("A b. C d.", "first one"), ("E f", "x"), ("", "")]
    assert task_of("data").pairs(Split("valid")).targets.raw(0) == ["first one", "second"]
    assert task_of("data").pairs(Split("test")).targets is None
    run(command, "--destdir joined --target-list sentences")
    assert task_of("joined").pairs(Split("valid")).targets.raw(0) == ["first one second"]


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        ([{"a": "x", "b": "y"}], "--source-column c --target-column b", "no column 'c'. Its header has: 'a', 'b'"),
        ([{"a": "x", "b": "y"}], "--source-column a", "--target-column"),
        ([{"a": "x", "b": "y"}], "--source-column a --target-column a", "both the source and the target"),
        ([{"src": "x", "tgt": "y"}, {"src": "x"}], "", "pairs.jsonl, line 2: tgt is missing"),
        ([{"src": "x", "tgt": {"y": 1}}], "", "line 1: tgt is not text"),
        ([{"src": "x", "tgt": True}], "", 'Put it in quotes, as in "true"'),
        ([{"a": "x", "b": "y"}], "", "Its header has: 'a', 'b'"),
        ([{"src": "x", "tgt": " "}], "", "tgt is empty in every row"),
        ([{"translation": {"de": "x", "en": "y"}}], "", "has translations in de, en"),
        ([{"translation": {"de": "x", "en": "y"}}], "-s de -t fr", "has translations in de, en"),
    ],
)
def test_mistakes_in_tables_are_named(rows, flags, expected):
    write_lines("pairs.jsonl", rows)
    assert expected in refusal("preprocess --task translation --trainpref pairs.jsonl", flags)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-large-cnn"])
def test_a_pretrained_tokenizer_gives_the_ids_of_transformers(name):
    import transformers

    prefix = "summarize: "
    source, target = "Zwei Ziegen.\nSie stehen im Regen.", "Two goats stand in the rain."
    Path("pairs.jsonl").write_text(json.dumps({"document": source, "summary": target}))
    lmkit.preprocess(task="translation", trainpref="pairs.jsonl", tokenizer=f"hf:{name}", source_prefix=prefix)
    task = task_of("data-bin")
    expected = transformers.AutoTokenizer.from_pretrained(name)(prefix + source, text_target=target)
    sources, targets = task.pairs(Split("train"))
    assert sources[0].tolist() == task.encode(source) == expected["input_ids"]
    assert targets[0].tolist() == task.encode_target(target) == expected["labels"]
    assert task.decode(expected["labels"]) == target
    if "t5" in name:
        assert (
            task_of("data-bin", source_prefix="sum: ").pairs(Split("train")).sources[0][:3].tolist()
            == (task.source_tokenizer.encode("sum: Zwei")[:3])
        )
    else:
        with pytest.raises(lmkit.UserError, match="Run lmkit-preprocess again, with --source-prefix 'sum: '"):
            task_of("data-bin", source_prefix="sum: ").pairs(Split("train"))


def test_no_output_may_replace_the_manifest_or_a_dictionary():
    Path("train.de").write_text("ja\n")
    Path("train.en").write_text("yes\n")
    run(PREPROCESS)
    with tracking_inputs():
        task_of("data")
        assert all(is_input(Path("data", name)) for name in ("manifest.json", "dict.de.txt", "dict.en.txt"))
