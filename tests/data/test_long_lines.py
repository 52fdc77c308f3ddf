"""A very long line is encoded in parts. That takes little memory, and changes no id."""

import json
import random
from pathlib import Path

import pytest

import lmkit
from lmkit.data.readers import corpus, long_lines
from lmkit.data.readers import text as text_module
from lmkit.data.tokenizers import huggingface, sentencepiece
from support import make_data, peak_memory, prose, refusal, run

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

TOKENIZERS = [
    "whitespace",
    "char",
    "sentencepiece --vocab-size 80 --tokenizer-sample-mb 0.05",
    "vocab.txt",
    "vocab.txt --pretokenized",
    "bytes --keep-newlines",
]


@pytest.fixture(autouse=True)
def _trained_tokenizers():
    Path("vocab.txt").write_text("\n".join(["[UNK]", *sorted(set(prose(99).split()))]), encoding="utf-8")
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([prose(99)], vocab_size=300, show_progress=False, special_tokens=["</s>"])
    backend.save("bytes.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file="bytes.json", eos_token="</s>").save_pretrained("bytes")


def scale_down(monkeypatch, size):
    monkeypatch.setattr(text_module, "CHUNK", size // 2)
    monkeypatch.setattr(long_lines, "MAX_CHUNK_BYTES", size)


def stored(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize("flags", ["", "--dataset-impl megatron --append-eod", "--dataset-impl lazy --split-sentences"])
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_encoding_in_parts_changes_no_byte(tokenizer, flags, monkeypatch):
    rng = random.Random(0)
    pieces = ["the cat", " ", "  ", "café", "😀", "\u3000", "drinks milk. The", "x" * 30, " " * 40, "\n", "\n\n"]
    Path("in.txt").write_text("".join(rng.choices(pieces, k=600)) + "\n" + " " * 99 + "\nend " * 9, encoding="utf-8")
    for module in (sentencepiece, huggingface):
        monkeypatch.setattr(module, "_SEGMENT", 50)
    run("preprocess --trainpref in.txt --destdir whole --tokenizer", tokenizer, flags)
    for size in (7, 40):
        scale_down(monkeypatch, size)
        run(f"preprocess --trainpref in.txt --destdir parts{size} --tokenizer", tokenizer, flags)
        assert stored(f"parts{size}") == stored("whole")


@pytest.mark.parametrize("tokenizer", [*TOKENIZERS, "whitespace --split-sentences"])
def test_a_long_line_takes_at_most_five_times_its_size(tokenizer, monkeypatch):
    """One emoji makes a Python string take four bytes for each character."""
    scale_down(monkeypatch, 1 << 12)
    for module in (sentencepiece, huggingface):
        monkeypatch.setattr(module, "_SEGMENT", 1 << 12)
    make_data("imports", prose(30), flags=f"--tokenizer {tokenizer}")
    part = prose(1000).replace(" .\nt", ". T").replace("\n", "😀 ").encode()
    peaks = []
    for repeats in (8, 32):  # a difference leaves out what does not depend on the line
        Path("in.txt").write_bytes(part * repeats)
        peaks.append(peak_memory(f"preprocess --trainpref in.txt --destdir data{repeats} --tokenizer", tokenizer))
    assert peaks[1] - peaks[0] <= 5 * 24 * len(part)


def test_a_long_json_record_takes_at_most_four_times_its_size(monkeypatch):
    scale_down(monkeypatch, 1 << 12)
    monkeypatch.setattr(corpus, "CHUNK", 1 << 12)
    Path("in.jsonl").write_text(json.dumps({"text": "some words " * 400_000}) + "\n")
    make_data("imports", prose(3))
    assert peak_memory("preprocess --trainpref in.jsonl") <= 4 * Path("in.jsonl").stat().st_size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_invalid_bytes_in_a_long_line(encoding, monkeypatch):
    scale_down(monkeypatch, 16)
    text = f"first\n{'é😀 ' * 20}bad\ud800{' é' * 20}\ud800\nlast\n"
    Path("in.txt").write_bytes(text.encode(encoding, "surrogatepass"))
    assert "in.txt, line 2: invalid" in refusal("preprocess --trainpref in.txt")
    for on_error in ("skip", "replace"):
        file = lmkit.TextFile(Path("in.txt"), on_error=on_error)
        found = b"".join(file.checked_chunks(lambda _: None)).decode()
        assert file.bad_lines == 1
        assert found.splitlines() == [line for _, line in file.lines()]
        assert found.count("\n") == {"skip": 2, "replace": 3}[on_error]


def test_the_limit_of_a_line(monkeypatch):
    scale_down(monkeypatch, 16)
    monkeypatch.setattr(text_module, "MAX_LINE", 100)
    make_data("data", "a\n" + "b" * 100 + "\n" + "c" * 100)
    Path("in.txt").write_text("a\n" + "b" * 101 + "\n")
    assert "in.txt, line 2 is over the limit of 100" in refusal("preprocess --trainpref in.txt")


@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_a_long_json_record_gives_the_bytes_of_its_text(ending, monkeypatch):
    texts = [prose(5) + "last" + ending, "short", prose(3, seed=1) + "\ud800 bad" + ending]
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = "preprocess --trainpref in.jsonl --tokenizer char --encoding-errors skip --destdir"
    run(command, "whole")
    scale_down(monkeypatch, 16)
    monkeypatch.setattr(corpus, "CHUNK", 8)
    run(command, "parts")
    assert stored("parts") == stored("whole")
