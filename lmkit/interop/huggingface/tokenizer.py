"""Rebuilding lmkit's tokenizers with Hugging Face's `tokenizers` library, so that an export needs no custom code."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from lmkit.data.dictionary import Dictionary, storable
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.character import CharacterTokenizer
from lmkit.data.tokenizers.huggingface import HuggingFaceTokenizer, quiet_transformers
from lmkit.data.tokenizers.marian import MarianTokenizer
from lmkit.data.tokenizers.sentencepiece import MODEL_FILE, SPACE, SentencePieceTokenizer
from lmkit.data.tokenizers.stored import are_same
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer
from lmkit.errors import UserError, import_extra
from lmkit.interop.huggingface.tokenizer_pair import save_tokenizer_pair
from lmkit.models.base import hooks_of
from lmkit.models.inherited import CHAT_TEMPLATE
from lmkit.tasks.common.seq2seq import Seq2SeqTask
from lmkit.training.loaded import LoadedModel

_SENTINEL = "extra_id_"  # how the roles of T5's sentinels start


class _Encoding(NamedTuple):
    """How a task encodes text beyond its tokenizer: the special tokens that it adds, and how it treats newlines."""

    opening: list[int]  # the special ids before a text
    separator: list[int]  # the special ids between the two texts of a pair
    closing: list[int]  # the special ids after a text
    joins_lines: bool  # whether a newline counts as a space, and not as the end token


def save_tokenizer(loaded: LoadedModel, folder: Path) -> None:
    """Write the files of a Hugging Face tokenizer that gives a text the same ids as the model's task does."""
    # The task may be a plugin's, so it is asked outside `quiet_transformers`, which would take the blame.
    task = loaded.task
    opening, closing = task.special_tokens_around
    encoding = _Encoding(opening, task.separator, closing, task.encode("a\nb") == task.encode("a b"))
    max_length = task.max_source_positions if isinstance(task, Seq2SeqTask) else hooks_of(loaded.model).max_positions
    if isinstance(task, Seq2SeqTask) and not are_same(task.source_tokenizer, task.tokenizer.for_sources()):
        save_tokenizer_pair(task.source_tokenizer, task.tokenizer, folder, task.max_source_positions)
        return
    if isinstance(task.tokenizer, MarianTokenizer) or (
        isinstance(task.tokenizer, HuggingFaceTokenizer) and _is_unchanged(task.tokenizer, encoding)
    ):
        for name, content in task.tokenizer.original_files().items():
            (folder / name).write_bytes(content)
        return
    with quiet_transformers("the converted tokenizer") as transformers:
        backend, roles = _build(task.tokenizer, encoding)
        wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=max_length, **roles)
        wrapper.save_pretrained(folder)
    if template := task.tokenizer.files().get(CHAT_TEMPLATE):
        (folder / CHAT_TEMPLATE).write_bytes(template)


def _is_unchanged(tokenizer: HuggingFaceTokenizer, encoding: _Encoding) -> bool:
    """Return whether the files that a Hugging Face tokenizer came with still give the task's ids."""
    return (
        _has_all_specials(tokenizer)
        and tokenizer.special_tokens_around == (encoding.opening, encoding.closing)
        and "tokenizer_config.json" in tokenizer.files()
    )


def _has_all_specials(tokenizer: HuggingFaceTokenizer) -> bool:
    """Return False if a task has added a special token, such as `<mask>`, to the dictionary."""
    dictionary = tokenizer.dictionary
    return all(tokenizer.backend.token_to_id(dictionary[index]) is not None for index in dictionary.specials.values())


def _build(tokenizer: Tokenizer, encoding: _Encoding) -> tuple[Any, dict[str, Any]]:
    """Return a `tokenizers.Tokenizer`, and its special tokens under transformers' names, such as `eos_token`."""
    import tokenizers

    dictionary = tokenizer.dictionary
    names = {role: dictionary[index] for role, index in dictionary.specials.items()}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        if not _has_all_specials(tokenizer):  # filler symbols stand between its own and the added special token
            backend.add_tokens(dictionary.symbols[backend.get_vocab_size() : -1])
        matched_after_normalizing = set()
        placeholders = [names.get("mask", ""), *_sentinels(dictionary)]
        takes_space = {name for name in placeholders if tokenizer.backend.token_to_id(name) is None}
    else:
        builders: dict[type, Any] = {
            WhitespaceTokenizer: _words,
            CharacterTokenizer: _characters,
            SentencePieceTokenizer: _pieces,
        }
        if type(tokenizer) not in builders:
            raise UserError(f"Hugging Face has no equivalent of --tokenizer {tokenizer.name}.")
        backend = builders[type(tokenizer)](tokenizers, tokenizer)
        if encoding.joins_lines:
            _join_lines(tokenizers, backend)
        else:
            _end_lines(tokenizers, backend, names["eos"], drops_last=bool(encoding.closing))
            if CHAT_TEMPLATE in tokenizer.files():  # a new line starts where the template writes the end token
                spelt_out = tokenizers.normalizers.Replace(names["eos"], "\n")
                backend.normalizer = tokenizers.normalizers.Sequence([spelt_out, backend.normalizer])
        if not encoding.closing:
            _keep_first_space(tokenizers, backend, tokenizer)
        # The normalizer must see the whole text, not only the parts between these tokens.
        matched_after_normalizing = {names["eos"], names.get("mask"), *_sentinels(dictionary)}
        takes_space = set()
    added = {
        role: tokenizers.AddedToken(
            name, special=True, normalized=name in matched_after_normalizing, lstrip=name in takes_space
        )
        for role, name in names.items()
    }
    backend.add_special_tokens(list(added.values()))
    backend.post_processor = _template(tokenizers, dictionary, encoding)
    roles: dict[str, Any] = {f"{role}_token": token for role, token in added.items() if not role.startswith(_SENTINEL)}
    if sentinels := [token for role, token in added.items() if role.startswith(_SENTINEL)]:
        roles["extra_special_tokens"] = sentinels
    if encoding.opening and encoding.closing:
        roles |= {"cls_token": added["bos"], "sep_token": added["eos"]}
    return backend, roles


def _sentinels(dictionary: Dictionary) -> list[str]:
    """Return the symbols `<extra_id_0>`, `<extra_id_1>`, ... that the task `span_corruption` has added."""
    return [dictionary[index] for role, index in dictionary.specials.items() if role.startswith(_SENTINEL)]


def _template(tokenizers: Any, dictionary: Dictionary, encoding: _Encoding) -> Any:
    """Return the post-processor that puts the special tokens around a text, or around a pair of texts."""
    opening = [dictionary[index] for index in encoding.opening]
    between = [dictionary[index] for index in encoding.separator]
    closing = [dictionary[index] for index in encoding.closing]
    return tokenizers.processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *between, "$B:1", *(f"{name}:1" for name in closing)],
        special_tokens=[(name, dictionary.index(name)) for name in {*opening, *between, *closing}],
    )


def _end_lines(tokenizers: Any, backend: Any, eos: str, drops_last: bool) -> None:
    """Make the tokenizer turn a newline into the end token. With `drops_last`, a final newline is removed."""
    replace = tokenizers.normalizers.Replace
    steps = [replace(tokenizers.Regex("\r\n?"), "\n")]
    if drops_last:
        steps.append(replace(tokenizers.Regex(r"\n\z"), ""))
    if backend.normalizer:
        steps.append(backend.normalizer)
    backend.normalizer = tokenizers.normalizers.Sequence([*steps, replace("\n", eos)])


def _join_lines(tokenizers: Any, backend: Any) -> None:
    """Make the tokenizer turn a newline into a space, as lmkit does for a classifier."""
    steps = [tokenizers.normalizers.Replace(tokenizers.Regex("[\r\n]"), " ")]
    if backend.normalizer:
        steps.append(backend.normalizer)
    backend.normalizer = tokenizers.normalizers.Sequence(steps)


def _keep_first_space(tokenizers: Any, backend: Any, tokenizer: Any) -> None:
    """Make decoding keep a leading space, since a pipeline appends the decoded continuation to the prompt."""
    decoders = tokenizers.decoders
    if isinstance(tokenizer, SentencePieceTokenizer):
        backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    elif isinstance(tokenizer, WhitespaceTokenizer):
        backend.decoder = decoders.Replace(tokenizers.Regex(r"\A"), " ")


def _word_level(tokenizers: Any, dictionary: Dictionary) -> Any:
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(dictionary.indices, dictionary[dictionary.special("unk")]))


def _words(tokenizers: Any, tokenizer: WhitespaceTokenizer) -> Any:
    """Return a Hugging Face `tokenizers.Tokenizer` that behaves like `--tokenizer whitespace`."""
    backend = _word_level(tokenizers, tokenizer.dictionary)
    spaces = "".join(char for char in map(chr, range(sys.maxunicode)) if char.isspace())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(f"[{spaces}]+"), "removed")
    return backend


def _characters(tokenizers: Any, tokenizer: CharacterTokenizer) -> Any:
    """Return a Hugging Face `tokenizers.Tokenizer` that behaves like `--tokenizer char`."""
    backend = _word_level(tokenizers, tokenizer.dictionary)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def _pieces(tokenizers: Any, tokenizer: SentencePieceTokenizer) -> Any:
    """Return a Hugging Face `tokenizers.Tokenizer` that behaves like a SentencePiece model (BPE or unigram)."""
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "huggingface", "Converting a SentencePiece model")
    model, dictionary = proto.ModelProto.FromString(tokenizer.files()[MODEL_FILE]), tokenizer.dictionary
    trainer, unk = model.trainer_spec, dictionary.special("unk")
    scores = {storable(piece.piece): piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    if (
        trainer.model_type not in (trainer.BPE, trainer.UNIGRAM)
        or trainer.user_defined_symbols
        or trainer.treat_whitespace_as_suffix
    ):
        raise UserError("Only BPE and unigram SentencePiece models without user-defined symbols can be converted.")
    added = sorted((piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED), key=len, reverse=True)
    if trainer.model_type == trainer.UNIGRAM:
        lowest = min(scores.values())
        scores |= dict.fromkeys(added, 0.0)
        vocabulary = [(symbol, scores.get(symbol, lowest)) for symbol in dictionary.symbols]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk, trainer.byte_fallback))
    else:
        if lacking := [piece for piece in scores if piece not in dictionary]:
            raise UserError(
                f"The --srcdict lacks {len(lacking):,} pieces of the SentencePiece model, such as {lacking[0]!r}, "
                "and Hugging Face's BPE cannot merge through a piece without an id."
            )
        ranked = sorted(scores, key=lambda piece: -scores[piece])
        halves = [(piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))]
        merges = [(left, right) for left, right in halves if left in scores and right in scores]
        options = {"unk_token": dictionary[unk], "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        options["ignore_merges"] = bool(added)  # no merge leads to an added piece
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(dictionary.indices, merges, **options))
    if added:  # the pieces of --add-tokens, of which the longest wins
        any_added = tokenizers.Regex("|".join(map(re.escape, added)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(any_added, "isolated")
    backend.normalizer = _normalizer(tokenizers, model.normalizer_spec, dictionary)
    decoders = tokenizers.decoders
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _normalizer(tokenizers: Any, spec: Any, dictionary: Dictionary) -> Any:
    """Return the normalizer that changes a text as SentencePiece's `spec` does, line by line."""
    normalizers, eos = tokenizers.normalizers, re.escape(dictionary[dictionary.special("eos")])

    def replace(pattern: str, content: str) -> Any:
        return normalizers.Replace(tokenizers.Regex(pattern), content)

    line = "\ue000"  # stands for a newline, which a character map would turn into a space
    steps = []
    if spec.precompiled_charsmap:
        steps += [replace("\n", line), normalizers.Precompiled(spec.precompiled_charsmap), replace(line, "\n")]
    if spec.remove_extra_whitespaces:
        steps += [replace("^ +| +$", ""), replace(" +", " ")]
    if spec.add_dummy_prefix:  # a space starts each line that has text, but not the end token's own name
        steps += [normalizers.Prepend(" "), replace("\n", "\n "), replace(rf"^ $|\A (?={eos}\z)", "")]
    if "mask" in dictionary.specials:
        mask = dictionary[dictionary.specials["mask"]]
        steps.append(replace(f" +{re.escape(mask)}", mask))
    if sentinels := _sentinels(dictionary):
        steps.append(replace(f" +(?={'|'.join(map(re.escape, sentinels))})", ""))
    return normalizers.Sequence([*steps, replace(" ", SPACE)])
