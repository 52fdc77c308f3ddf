import bz2
import gzip
import itertools
import json
import lzma
import os
import shutil
from pathlib import Path

import pytest

from lmkit import DataFolder
from lmkit.data.readers import text as text_module
from support import REFERENCE, fairseq, make_data, peak_memory, prose, reference_cases, refusal, run, spawn, start

TEXT = "naïve café 😀\n\nthe end\tof it\n"
FILES = ("dict.txt", "train.bin", "train.idx")


def binarized(content, flags="", name="in.txt", command=run, **how):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    shutil.rmtree("out", ignore_errors=True)
    command("preprocess --trainpref", Path(name), "--destdir out", flags, **how)
    return [Path("out", file).read_bytes() for file in FILES]


def lines(split="train", folder="out"):
    folder = DataFolder(folder)
    arrays, tokenizer = folder.open(split), folder.tokenizer()
    return [tokenizer.decode(arrays[index][:-1].tolist()) for index in range(len(arrays))]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("case", reference_cases("preprocess/cases.json"), ids=lambda case: case["name"])
def test_the_bytes_are_those_that_fairseq_wrote(case, workers):
    source = REFERENCE / "preprocess"
    for name in ("train.txt", "valid.txt", "given_dict.txt"):
        shutil.copyfile(source / name, name)
    given = Path("given_dict.txt").read_bytes()
    filler = b"".join(b"filler%d 1\n" % number for number in range(65_496 - given.count(b"\n")))
    Path("large_dict.txt").write_bytes(filler + given)
    run(f"preprocess --only-source --trainpref train.txt --validpref valid.txt --workers {workers}", case["flags"])
    for name in (*FILES, "valid.bin", "valid.idx"):
        is_left_out = (case["name"], name) == ("uint32", "dict.txt")
        expected = Path("large_dict.txt") if is_left_out else source / case["name"] / name
        assert Path("data-bin", name).read_bytes() == expected.read_bytes(), name


@pytest.mark.fairseq
def test_the_bytes_are_real_fairseqs_on_odd_text():
    ours = binarized(prose(50) + "aa\rbb\n x\u2028y\x85z\x0cw\xa0v \n<unk> </s> <s> <pad> madeupword0000\n\x1c\nlast")
    fairseq("fairseq-preprocess", "--only-source --trainpref in.txt --destdir theirs")
    assert ours == [Path("theirs", file).read_bytes() for file in FILES]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.removesuffix("\n"),
        *(TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        *(
            compress(TEXT.encode())
            for compress in (lambda raw: gzip.compress(raw, mtime=0), lzma.compress, bz2.compress)
        ),
    ],
    ids=itertools.count(),
)
def test_a_file_as_people_save_it_gives_the_clean_result(content):
    assert binarized(content, name="my café.txt") == binarized(TEXT)


def test_the_locale_changes_nothing():
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert binarized(TEXT, command=spawn, env=plain) == binarized(TEXT)
    assert "caf" in spawn("inspect out --task masked_lm", env=plain).out


@pytest.mark.parametrize("content", ["aa\rbb\ncc\rdd\nee\rff\ngg\n", "😀😀 😀\r\n" * 9])
@pytest.mark.parametrize("tokenizer", ["whitespace", "char"])
def test_workers_and_chunks_change_no_byte(content, tokenizer, monkeypatch):
    whole = binarized(content, f"--tokenizer {tokenizer}")
    monkeypatch.setattr(text_module, "CHUNK", 3)
    for workers in (1, 2, 3, 8, 64):
        assert binarized(content, f"--tokenizer {tokenizer} --workers {workers}") == whole


def test_only_line_feeds_and_carriage_returns_end_a_line():
    Path("in.txt").write_bytes("a\u2028b\x85c\x0cd\re\n".encode())
    assert "carriage returns" in run("preprocess --trainpref in.txt --destdir out").err
    assert lines() == ["a b c d", "e"]


def test_invalid_bytes():
    Path("in.txt").write_bytes(b"ok\ncaf\xe9\n")
    command = "preprocess --trainpref in.txt --destdir out --overwrite"
    assert "in.txt, line 2" in refusal(command)
    assert not Path("out").exists()
    for flags, expected in {"skip": ["ok"], "replace": ["ok", "caf\ufffd"]}.items():
        assert "1 lines with invalid bytes" in run(command, "--encoding-errors", flags).err
        assert lines() == expected
    run(command, "--encoding cp1252")
    assert lines() == ["ok", "café"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no text"), (b"\n \n\r\n", "no text"), (gzip.compress(prose(99).encode())[:-9], "cut short")],
    ids=["empty", "blank", "cut"],
)
def test_a_file_without_whole_text_is_an_error(content, message):
    Path("in.txt").write_bytes(content)
    assert message in refusal("preprocess --trainpref in.txt")


def test_a_json_record_is_a_document():
    records = "".join(json.dumps({"id": 1, "body": text}) + "\n" for text in ["a b\nc", "é"])
    assert binarized(gzip.compress(records.encode()), "--json-key body") == binarized("a b\nc\n\né\n")
    named = lzma.compress(records.replace("body", "text").encode())
    assert binarized(named, name="in.JSONL.xz") == binarized("a b\nc\n\né\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"text": "a"', "not valid JSON"), ('{"body": "a"}', "no key 'text'"), ('{"text": null}', "null"),
     ("[1]", "not a JSON object"), ("[" * 100_000, "nested too deeply"), ('{"text": "\\ud800"}', "invalid")],
    ids=itertools.count(),
)  # fmt: skip
def test_a_bad_record_is_named_by_its_line(line, message):
    Path("in.jsonl").write_text('{"text": "fine"}\n\n' + line + "\n")
    error = refusal("preprocess --trainpref in.jsonl")
    assert "in.jsonl, line 3" in error
    assert message in error


def test_several_files():
    for name in "abc":
        Path(f"{name}.txt").write_text(name)
    run("preprocess --trainpref '*.txt' --validpref a.txt,b.txt --testpref a.txt c.txt --destdir out")
    assert [lines(split) for split in ("train", "valid", "valid1", "test")] == [[*"abc"], ["a"], ["b"], ["a", "c"]]


def test_unknown_validation_words_get_a_warning():
    Path("a.txt").write_text("a b\n")
    Path("b.txt").write_text("x y z a\n")
    assert "WARNING: 75% of the words in valid" in run("preprocess --trainpref a.txt --validpref b.txt").err


def test_other_data_is_replaced_only_on_request():
    before = binarized("a b\n")
    Path("other.txt").write_text("x y\n")
    assert "--overwrite" in refusal("preprocess --trainpref other.txt --destdir out")
    assert [Path("out", file).read_bytes() for file in FILES] == before
    run("preprocess --trainpref other.txt --destdir out --overwrite")
    assert lines() == ["x y"]


def test_an_edited_dictionary_is_refused():
    make_data("out", "a a b\n")
    Path("out/dict.txt").write_text("b 1\na 2\nmadeupword0000 0\nmadeupword0001 0\n")
    assert "not the dictionary" in refusal("inspect out")


def test_a_killed_run_never_loads_and_needs_no_cleaning():
    os.mkfifo("pipe")
    process = start("preprocess --trainpref pipe --destdir out")
    with Path("pipe").open("w") as pipe:
        print(prose(10), file=pipe, flush=True)
        assert "Another lmkit command" in refusal("preprocess --trainpref pipe --destdir out")
        process.kill()
        process.communicate()
    assert "not a finished data folder" in refusal("inspect out")
    make_data("out", "a b\n")
    assert lines() == ["a b"]
    assert not Path("out/.staging").exists()


def test_memory_does_not_grow_with_the_corpus():
    peaks = []
    for megabytes in (50, 250):  # less would not fill the buffers
        part = prose(2000)
        Path("in.txt").write_text(part * (megabytes * 10**6 // len(part)))
        peaks.append(peak_memory("preprocess --trainpref in.txt --destdir out --overwrite --workers 2"))
    assert peaks[1] < peaks[0] + 25e6


def test_one_line_of_20_megabytes():
    binarized("some words " * 2_000_000)
    assert "samples: 31497" in run("inspect out --task masked_lm --sample-break-mode eos").out
