"""Files that are not the plain text that they seem to be: compressed, piped, marked up or binary."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.readers.file_kinds import zstd
from support import prose, refusal, run

RECORDS = "".join(json.dumps({"id": number, "text": f"record {number}"}) + "\n" for number in range(3)).encode()
DOCUMENTS = ["record 0", "", "record 1", "", "record 2"]
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\x00\x00\x00four"


def stored_lines(folder="data-bin"):
    folder = lmkit.DataFolder(folder)
    arrays, tokenizer = folder.open("train"), folder.tokenizer()
    return [tokenizer.decode(arrays[index][:-1].tolist()) for index in range(len(arrays))]


def with_large_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(content) + compressor.flush()


@pytest.mark.parametrize(
    "content",
    [
        zstd.compress(RECORDS),
        zstd.compress(RECORDS[:40]) + zstd.compress(RECORDS[40:]),
        SKIPPABLE_FRAME + zstd.compress(RECORDS[:9]) + SKIPPABLE_FRAME + zstd.compress(RECORDS[9:]),
        with_large_window(RECORDS),
    ],
    ids=["one frame", "two frames", "skippable frames", "large window"],
)
def test_zstd_is_read_like_gzip(content):
    Path("shard.jsonl.zst").write_bytes(content)
    run("preprocess --trainpref shard.jsonl.zst")
    assert stored_lines() == DOCUMENTS


def test_damaged_zstd_is_an_error():
    first, second = zstd.compress(prose(400).encode()), zstd.compress(prose(400, seed=1).encode())
    for content in (first[:5], first[:-1], first + second[:2], first + second[:-9], first + b"something else"):
        Path("in.txt.zst").write_bytes(content)
        assert "in.txt.zst is damaged or cut short" in refusal("preprocess --trainpref in.txt.zst")


def preprocess_from_pipe(content):
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[content], daemon=True)
    writer.start()
    return run("preprocess --trainpref pipe")


@pytest.mark.parametrize("content", [RECORDS, b"\n " + RECORDS.replace(b"{", b"{ "), zstd.compress(RECORDS)])
def test_json_lines_from_a_pipe_are_records(content):
    assert "pipe is read as JSON Lines" in preprocess_from_pipe(content).err
    assert stored_lines() == DOCUMENTS


@pytest.mark.parametrize("content", [RECORDS.replace(b"text", b"body"), b'[\n {\n  "text": "a"\n }\n]\n'])
def test_other_json_from_a_pipe_gets_a_warning(content):
    assert "WARNING: pipe looks like JSON" in preprocess_from_pipe(content).err


def test_a_file_that_is_named_as_text_stays_text():
    Path("in.txt").write_bytes(RECORDS)
    assert "WARNING: in.txt looks like JSON" in run("preprocess --trainpref in.txt").err
    assert stored_lines() == RECORDS.decode().splitlines()


def test_wikiextractors_default_output_gets_one_warning_whose_advice_works():
    Path("AA").mkdir()
    for name in ("wiki_00", "wiki_01"):
        Path("AA", name).write_text('<doc id="7" url="?curid=7" title="Owl">\nOwl\n\nOwls hunt.\n\n</doc>\n')
    assert run("preprocess --trainpref AA --destdir tags").err.count("WikiExtractor with --json") == 1
    for name in ("wiki_00", "wiki_01"):
        Path("AA", name).write_text('{"id": "7", "url": "?curid=7", "title": "Owl", "text": "Owls hunt."}\n')
    assert "WARNING" not in run("preprocess --trainpref AA").err
    assert stored_lines() == ["Owls hunt.", "", "Owls hunt."]


def token_ids(vocabulary, count, dtype, seed):
    """Ids that are evenly spread, or that fall off as words do, in the order of their counts or in another."""
    rng = np.random.default_rng(seed)
    weights = [np.ones(vocabulary), 1 / np.arange(1, vocabulary + 1), 1 / (1 + rng.permutation(vocabulary))][seed % 3]
    return rng.choice(vocabulary, count, p=weights / weights.sum()).astype(dtype).tobytes()


@pytest.mark.parametrize("name", ["train.bin", "ids"])
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_token_ids_are_called_binary(dtype, name):
    for vocabulary in (4, 27, 65, 256, 1000, 8000, 32_000, 50_257, 65_536, 128_256, 262_144):
        if vocabulary <= np.iinfo(dtype).max + 1:
            for seed in range(6):
                Path(name).write_bytes(token_ids(vocabulary, 300 if seed < 3 else 5000, dtype, seed))
                with pytest.raises(lmkit.UserError, match="holds binary data"):
                    list(lmkit.TextFile(Path(name)).lines())


@pytest.mark.parametrize("flags", ["", "--encoding latin-1", "--encoding-errors replace"])
def test_a_few_token_ids_get_no_advice_about_encodings(flags):
    np.array([818, 262, 3726, 11, 1793, 2727, 198, 50256], "<u2").tofile("tokens.bin")
    message = refusal("preprocess --trainpref tokens.bin", flags)
    assert "tokens.bin holds binary data" in message
    assert "--encoding" not in message


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café “naïf” coûte 3 €.\n", "cp1252"),
        ("Ночью сова охотится на мышей.\n", "cp1251"),
        ("Ночью сова охотится на мышей.\n", "utf-16-le"),
        ("猫头鹰在夜里捉老鼠。\n", "utf-16-le"),
        ("フクロウは夜にネズミを狩る。\n", "utf-16-be"),
        ("フクロウは夜にネズミを狩る。\n", "shift_jis"),
    ],
)
def test_text_in_another_encoding_keeps_its_advice(text, encoding):
    Path("in.txt").write_bytes((text * 300).encode(encoding))
    assert "--encoding" in refusal("preprocess --trainpref in.txt")
    run("preprocess --trainpref in.txt --tokenizer char --encoding", encoding)
    assert stored_lines() == [text.strip()] * 300


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark_is_still_recognised(encoding):
    text = "The owl (сова, 猫头鹰, κουκουβάγια) hunts 😀.\n" * 99
    Path("in.txt").write_bytes(text.encode(encoding))
    assert [line for _, line in lmkit.TextFile(Path("in.txt")).lines()] == text.splitlines()


def test_utf8_with_control_characters_is_text():
    Path("in.txt").write_text("a\x01b\x01c\x00d\n" * 99)
    assert [line for _, line in lmkit.TextFile(Path("in.txt")).lines()] == ["a\x01b\x01c\x00d"] * 99


def test_a_json_array_may_have_a_space_before_its_first_record():
    Path("in.json").write_bytes(b"[ " + b", ".join(RECORDS.splitlines()).replace(b"{", b"{\n") + b" ]")
    run("preprocess --trainpref in.json")
    assert stored_lines() == DOCUMENTS
