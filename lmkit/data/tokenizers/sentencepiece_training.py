"""Training a SentencePiece model that is lossless, and that can be exported to Hugging Face's `tokenizers`."""

import io
import itertools
from collections.abc import Iterator

import numpy as np

from lmkit.data.dictionary import FAIRSEQ_SPECIALS
from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.long_lines import cut_line, is_long_line
from lmkit.data.readers.text import cut_at_spaces
from lmkit.errors import UserError
from lmkit.messages import notice

_SENTENCE = 1000  # the most characters of a sentence; the trainer silently skips any of more than 4192 bytes
_SMALLEST_WITH_BYTES = 512  # below this size, 256 byte pieces would leave too little room for text
_LOWEST_COVERAGE = 0.98  # the least that SentencePiece accepts


def _sentences(corpus: Corpus) -> Iterator[list[str]]:
    """Yield the corpus's lines, cut to the length that the trainer takes, a few MB at a time."""
    for chunk in corpus.chunks("Sampling text"):
        if is_long_line(chunk):
            parts = cut_line(chunk, _SENTENCE)
            while sentences := list(itertools.islice(parts, 1000)):
                yield sentences
        else:
            lines = chunk.decode().split("\n")
            yield [part for line in lines if line for part in cut_at_spaces(line, _SENTENCE)]


def sample_sentences(corpus: Corpus, max_bytes: int) -> list[bytes]:
    """Return every n-th sentence, where n is the smallest power of two for which they fit in `max_bytes`."""
    kept: list[bytes] = []
    size, seen, stride = 0, 0, 1
    for sentences in _sentences(corpus):
        new = [sentence.encode() for sentence in sentences[-seen % stride :: stride]]
        kept += new
        size += sum(map(len, new))
        seen += len(sentences)
        while size > max_bytes and len(kept) > 1:
            kept, stride = kept[::2], stride * 2
            size = sum(map(len, kept))
    if stride > 1:
        notice(f"The tokenizer is trained on 1 line in {stride}; --tokenizer-sample-mb sets how much.")
    return kept


def _coverage(sentences: list[bytes], vocab_size: int, with_bytes: bool) -> float:
    """Return SentencePiece's `character_coverage`: the share of the text whose characters get pieces of their own.

    With `with_bytes`, the other characters are spelt in byte pieces. Raises a `UserError` if `vocab_size` is too small.
    """
    counts = np.zeros(0x110000, np.int64)
    counts[ord(" ")] = len(sentences)
    for first in range(0, len(sentences), 1000):
        text = b"".join(sentences[first : first + 1000]).decode()
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
        counts[: len(found)] += found
    shares = np.cumsum(np.sort(counts[counts > 0])[::-1]) / counts.sum()
    reserved = len(FAIRSEQ_SPECIALS)
    if with_bytes:
        reserved += 256
        needed = reserved + int(np.searchsorted(shares, _LOWEST_COVERAGE)) + 2
    else:
        needed = reserved + len(shares)
    if vocab_size < needed:
        raise UserError(
            f"--vocab-size {vocab_size} is too small for a text with {len(shares):,} different characters. "
            f"Give {needed if with_bytes or needed < _SMALLEST_WITH_BYTES else 2 * needed} or more."
        )
    if not with_bytes:
        return 1.0
    room = (vocab_size - reserved) * 3 // 4  # leave a quarter for merged pieces
    return float(np.clip(shares[min(room, len(shares)) - 1], _LOWEST_COVERAGE, 0.9999))


def train_model(corpus: Corpus, vocab_size: int, sample_bytes: int) -> bytes:
    """Train a BPE model of `vocab_size` pieces on at most `sample_bytes` of the corpus, and return its bytes."""
    import sentencepiece

    sentences = sample_sentences(corpus, sample_bytes)
    with_bytes = vocab_size >= _SMALLEST_WITH_BYTES
    coverage = _coverage(sentences, vocab_size, with_bytes)
    notice(f"Training a SentencePiece model of {vocab_size:,} pieces on {sum(map(len, sentences)) / 1e6:.1f} MB")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=coverage,
            byte_fallback=with_bytes,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
            **{f"{role}_id": index for role, index in FAIRSEQ_SPECIALS.items()},
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2] or error
        raise UserError(f"SentencePiece cannot learn {vocab_size} pieces from this text: {reason}") from None
    size = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()
    if size < vocab_size:
        notice(f"The text is too small for {vocab_size:,} pieces; it gives {size:,}.")
    return model.getvalue()
