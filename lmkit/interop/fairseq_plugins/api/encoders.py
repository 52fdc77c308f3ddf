"""`fairseq.data.encoders`: the GPT-2 and SentencePiece tokenizers, which return subwords separated by spaces."""

from pathlib import Path
from typing import Any

from lmkit.data.tokenizers import load_tokenizer
from lmkit.errors import UserError, import_extra

_GPT2 = "hf:openai-community/gpt2"


class _Gpt2:
    """`--bpe gpt2`. As in fairseq, the encoded text consists of GPT-2's token ids, written as numbers."""

    def __init__(self, args: Any) -> None:
        files = [getattr(args, name, None) for name in ("gpt2_encoder_json", "gpt2_vocab_bpe")]
        if not any(files):
            self._backend = load_tokenizer(_GPT2).backend  # type: ignore[attr-defined]
        elif all(name and Path(name).is_file() for name in files):
            self._backend = import_extra("tokenizers", "huggingface", "--bpe gpt2").ByteLevelBPETokenizer(*files)
        else:
            raise UserError("--gpt2-encoder-json and --gpt2-vocab-bpe must both name files. Or leave both out.")

    def encode(self, text: str) -> str:
        return " ".join(map(str, self._backend.encode(text).ids))

    def decode(self, text: str) -> str:
        return str(self._backend.decode([int(word) for word in text.split() if word.isdigit()]))


class _SentencePiece:
    """`--bpe sentencepiece`. The encoded text consists of the pieces."""

    def __init__(self, args: Any) -> None:
        if not getattr(args, "sentencepiece_model", None):
            raise UserError("--bpe sentencepiece needs --sentencepiece-model FILE.model.")
        self._processor = load_tokenizer(args.sentencepiece_model).processor  # type: ignore[attr-defined]

    def encode(self, text: str) -> str:
        return " ".join(self._processor.encode(text, out_type=str))

    def decode(self, text: str) -> str:
        return text.replace(" ", "").replace("\u2581", " ").strip()


def build_bpe(args: Any) -> _Gpt2 | _SentencePiece | None:
    """Return the subword tokenizer that `--bpe` names, or None if the flag is not given."""
    name = getattr(args, "bpe", None)
    if not name:
        return None
    return _Gpt2(args) if name == "gpt2" else _SentencePiece(args)


def build_tokenizer(args: Any) -> None:
    """Return None, since lmkit refuses fairseq's `--tokenizer` flag for Moses and NLTK."""
