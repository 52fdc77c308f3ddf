"""Streaming gives the text of plain generation, with work that is linear in the number of tokens."""

import numpy as np
import pytest

import lmkit
from lmkit.generation.sampling import Sampling
from lmkit.inference import handle
from support import make_data, prose, random_model

TOKENIZERS = ["whitespace", "char", "sentencepiece --vocab-size 512"]


def load(tokenizer):
    make_data("data", prose(60), flags=f"--tokenizer {tokenizer}")
    return lmkit.load(random_model("data", "--task language_modeling"))


def streamed(model, prompt, tokens, monkeypatch):
    monkeypatch.setattr(handle, "next_tokens", lambda *_: ({0: token} for token in tokens))
    return list(model.stream_ids(prompt, Sampling()))


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_any_tokens_stream_as_they_decode_at_once(tokenizer, monkeypatch):
    model, rng = load(tokenizer), np.random.default_rng(0)
    prompt = model.prompt_ids("the cat")
    parts = [model.task.tokenizer.encode(text) for text in ("the bee", " ", "  ", "中文", "😀", "café")]
    parts += [[0], [1] * 9, [2], [2] * 9]
    for _ in range(100):
        tokens = [token for part in rng.integers(len(parts), size=20) for token in parts[part]]
        tokens += rng.integers(len(model.dictionary), size=rng.integers(30)).tolist()
        assert "".join(streamed(model, prompt, tokens, monkeypatch)) == model.continuation(prompt, tokens)


@pytest.mark.parametrize("pattern", ["text", "newlines", "broken characters"])
def test_the_tokens_decoded_grow_linearly(pattern, monkeypatch):
    model = load(TOKENIZERS[-1])
    encode, decode, decoded = model.task.tokenizer.encode, model.task.decode, []
    unit = {"text": encode("the owl hunts 中文"), "newlines": [2], "broken characters": encode("中")[-1:]}[pattern]
    monkeypatch.setattr(model.task, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    for count in (500, 8000):
        decoded.clear()
        pieces = streamed(model, model.prompt_ids("the"), (unit * count)[:count], monkeypatch)
        assert sum(decoded) < 50 * count
        assert pattern != "text" or len(pieces) > count / 3
