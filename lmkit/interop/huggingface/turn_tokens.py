"""Making the tokens that start and end a chat's turns special in an exported tokenizer, so that decoding skips them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.huggingface import TOKENIZER_FILE
from lmkit.data.tokenizers.sentencepiece import SPACE, SentencePieceTokenizer
from lmkit.tasks.instruction_tuning.template import ChatTemplate


def mark_turn_tokens(tokenizer: Tokenizer, assets: Mapping[str, bytes], folder: Path) -> None:
    """Edit the files of a tuned model's exported tokenizer. The ids of a conversation stay the same."""
    encoder, path = ChatTemplate.of(tokenizer, assets).encoder, folder / TOKENIZER_FILE
    description = json.loads(path.read_bytes())
    added = {token["content"]: token for token in description["added_tokens"]}
    ordinary = sorted(name for name in encoder.special if not added.get(name, {}).get("special"))
    if not ordinary:
        return
    for name in ordinary:
        # One of lmkit's own tokenizers has the token in its vocabulary, and normalizes the text across it.
        plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
        added.setdefault(name, {"id": encoder.tokens[name], "content": name, **plain})["special"] = True
    if isinstance(tokenizer, SentencePieceTokenizer):  # a token's name is normalized too, and must get no space
        first_space = rf"\A{SPACE}(?=(?:{'|'.join(map(re.escape, ordinary))})\z)"
        step = {"type": "Replace", "pattern": {"Regex": first_space}, "content": ""}
        description["normalizer"] = {"type": "Sequence", "normalizers": [description["normalizer"], step]}
    description["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    path.write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")

    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    for token in config.get("added_tokens_decoder", {}).values():
        if token["content"] in ordinary:
            token["special"] = True
    path.write_text(json.dumps(config), encoding="utf-8")
