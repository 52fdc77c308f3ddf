"""Extending a tokenizer with new tokens, for `lmkit-preprocess --add-tokens`. The ids of its old tokens stay."""

from collections.abc import Callable, Sequence
from typing import Any

from lmkit.data.dictionary import Dictionary, is_filler, storable
from lmkit.data.tokenizers.base import Tokenizer
from lmkit.data.tokenizers.character import CharacterTokenizer
from lmkit.data.tokenizers.huggingface import TOKENIZER_FILE, HuggingFaceTokenizer
from lmkit.data.tokenizers.sentencepiece import MODEL_FILE, SPACE, SentencePieceTokenizer
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer
from lmkit.data.tokenizers.wordpiece import WordPieceTokenizer
from lmkit.errors import UserError, import_extra
from lmkit.messages import excerpt, notice

MAX_TOKENS = 100_000
_MAX_CHARACTERS = 1000


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str], special: bool = False) -> Tokenizer:
    """Return a copy of the tokenizer in which each of `tokens` is one token, and print what is new.

    Args:
        tokenizer: The tokenizer to extend. If it has all the tokens already, it is returned itself.
        tokens: The tokens, as they are written in a text.
        special: Whether a Hugging Face tokenizer is to take them as special tokens, which it never normalizes.

    Raises:
        UserError: This kind of tokenizer cannot be extended, or cannot have one of the tokens.
    """
    extend = _EXTENDERS.get(type(tokenizer))
    sources = tokenizer._source_side or tokenizer.for_sources()
    if extend is None or sources.dictionary is not tokenizer.dictionary:
        what = f"--tokenizer {tokenizer.name}" if extend is None else "a model with a vocabulary for each language"
        raise UserError(f"Tokens cannot be added to {what}. Drop --add-tokens, or use another tokenizer.")
    if len(tokens) > MAX_TOKENS or any(not token.strip() or len(token) > _MAX_CHARACTERS for token in tokens):
        raise UserError(
            f"--add-tokens takes at most {MAX_TOKENS:,} tokens, of 1 to {_MAX_CHARACTERS:,} characters and not blank."
        )
    is_known = {token: _is_one_token(tokenizer, token) for token in tokens}
    if known := [token for token in is_known if is_known[token]]:
        notice(f"The tokenizer already has {len(known):,} of the tokens to add: {excerpt(' '.join(known), 200)}.")
    new = [token for token in is_known if not is_known[token]]
    if not new:
        return tokenizer
    extended = extend(tokenizer, new, special)
    for token in new:
        if not _is_one_token(extended, token, by_encoding=True):
            raise UserError(
                f"{excerpt(token)} cannot be one token of --tokenizer {tokenizer.name}, which splits it. "
                "Leave it out of --add-tokens."
            )
    notice(f"Added {len(new):,} tokens to the tokenizer: {excerpt(' '.join(new), 200)}.")
    return extended


def _is_one_token(tokenizer: Tokenizer, token: str, by_encoding: bool = False) -> bool:
    """Return whether the tokenizer has the token. With `by_encoding`, it must also find the token in a text."""
    dictionary = tokenizer.dictionary
    ids = tokenizer.encode(token)
    if isinstance(tokenizer, SentencePieceTokenizer) and len(ids) == 2 and dictionary[ids[0]] == SPACE:
        ids = ids[1:]  # the space before a line
    is_found = len(ids) == 1 and ids[0] != dictionary.specials.get("unk")
    return is_found or (not by_encoding and storable(token) in dictionary)


def _copy(dictionary: Dictionary, appended: Sequence[str]) -> Dictionary:
    copy = Dictionary.from_state_dict(dictionary.state_dict())
    for symbol in appended:
        copy.add_symbol(storable(symbol))
    return copy


def _extend_dictionary(tokenizer: Tokenizer, tokens: Sequence[str], special: bool) -> Tokenizer:
    """Extend a tokenizer that is no more than its dictionary."""
    return type(tokenizer)(_copy(tokenizer.dictionary, tokens), tokenizer.files())


def _extend_sentencepiece(tokenizer: SentencePieceTokenizer, tokens: Sequence[str], special: bool) -> Tokenizer:
    """Append user-defined pieces to a SentencePiece model, which cuts them out of a text wherever they stand."""
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "huggingface", "Extending a SentencePiece model")
    model = proto.ModelProto.FromString(tokenizer.files()[MODEL_FILE])
    present = {piece.piece for piece in model.pieces}  # with --srcdict, a piece may lack an id
    pieces = list(dict.fromkeys(token.replace(" ", SPACE) for token in tokens))
    for piece in pieces:
        if piece not in present:
            model.pieces.add(piece=piece, score=0.0, type=proto.ModelProto.SentencePiece.USER_DEFINED)
    files = tokenizer.files() | {MODEL_FILE: model.SerializeToString()}
    return SentencePieceTokenizer(_copy(tokenizer.dictionary, pieces), files)


def _extend_huggingface(tokenizer: HuggingFaceTokenizer, tokens: Sequence[str], special: bool) -> Tokenizer:
    """Add tokens as transformers does. They take the first unused ids, for which a model may have spare rows."""
    old, backend = tokenizer.dictionary, type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    if backend.normalizer and not special:
        _check_distinct(tokens, backend.normalizer.normalize_str)
    (backend.add_special_tokens if special else backend.add_tokens)(list(tokens))
    # The backend lacks a special token that a task has appended, such as <mask>. That moves behind the new tokens.
    size = len(old)
    while size - 1 in old.specials.values() and tokenizer.backend.id_to_token(size - 1) is None:
        size -= 1
    symbols, counts = old.symbols[:size], old.counts[:size]
    for token in tokens:
        index = backend.token_to_id(token)
        if index == len(symbols):
            symbols.append(storable(token))
            counts.append(0)
        elif is_filler(symbols[index]):
            symbols[index] = storable(token)
        else:
            raise UserError(
                f"{excerpt(token)} would get the id of {excerpt(symbols[index])}, because the vocabulary has gaps or "
                "repeated tokens. Drop --add-tokens, and append the tokens to the vocabulary's file."
            )
    dictionary = Dictionary(symbols, {role: index for role, index in old.specials.items() if index < size})
    dictionary.counts = counts
    for role, index in sorted(old.specials.items(), key=lambda item: item[1]):
        dictionary.add_special(role, old[index])
    extended = type(tokenizer)(dictionary, tokenizer.files() | {TOKENIZER_FILE: backend.to_str().encode()})
    extended.keeps_newlines = tokenizer.keeps_newlines
    if isinstance(extended, WordPieceTokenizer) and isinstance(tokenizer, WordPieceTokenizer):
        extended.reads_tokens = tokenizer.reads_tokens
    return extended


def _check_distinct(tokens: Sequence[str], normalize: Callable[[str], str]) -> None:
    """Refuse two tokens that the tokenizer cannot tell apart, as an uncased one cannot "DNA" and "dna"."""
    spellings: dict[str, str] = {}
    for token in tokens:
        if (other := spellings.setdefault(normalize(token), token)) != token:
            raise UserError(f"The tokenizer reads {other!r} and {token!r} alike. Give only one to --add-tokens.")


_EXTENDERS: dict[type, Callable[[Any, Sequence[str], bool], Tokenizer]] = {
    WhitespaceTokenizer: _extend_dictionary,
    CharacterTokenizer: _extend_dictionary,
    SentencePieceTokenizer: _extend_sentencepiece,
    HuggingFaceTokenizer: _extend_huggingface,
    WordPieceTokenizer: _extend_huggingface,
}
