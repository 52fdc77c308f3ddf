"""lmkit's tokenizers in the terms of `tokenizers`, so that raw text gets the same ids without custom code."""

import re
import sys
from pathlib import Path
from typing import Any

from lmkit.data.dictionary import Dictionary, storable
from lmkit.data.tokenizers.character import CharacterTokenizer
from lmkit.data.tokenizers.huggingface import HuggingFaceTokenizer
from lmkit.data.tokenizers.sentencepiece import MODEL_FILE, SPACE, SentencePieceTokenizer
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer
from lmkit.errors import UserError, import_extra
from lmkit.training.loaded import LoadedModel


def save_tokenizer(transformers: Any, loaded: LoadedModel, folder: Path) -> None:
    import tokenizers

    tokenizer, dictionary, (opening, closing) = (
        loaded.task.tokenizer,
        loaded.task.dictionary,
        loaded.task.special_tokens_around,
    )
    names = {role: dictionary[index] for role, index in dictionary.specials.items()}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        is_whole = all(tokenizer.backend.token_to_id(name) is not None for name in names.values())
        if (
            is_whole
            and tokenizer.special_tokens_around == (opening, closing)
            and "tokenizer_config.json" in tokenizer.files()
        ):
            for name, content in tokenizer.files().items():
                (folder / name).write_bytes(content)
            return
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        backend.add_tokens([] if is_whole else dictionary.symbols[backend.get_vocab_size() : -1])  # the filler
        late = set()
    else:
        builders: dict[type, Any] = {
            WhitespaceTokenizer: _words,
            CharacterTokenizer: _characters,
            SentencePieceTokenizer: _pieces,
        }
        if type(tokenizer) not in builders:
            raise UserError(f"Hugging Face has no equivalent of --tokenizer {tokenizer.name}.")
        backend = builders[type(tokenizer)](tokenizers, tokenizer)
        if loaded.task.encode("a\nb") == loaded.task.encode("a b"):
            _join_lines(tokenizers, backend)
        else:
            _end_lines(tokenizers, backend, names["eos"], drops_last=bool(closing))
        if not closing:
            _keep_first_space(tokenizers, backend, tokenizer)
        # These are found after normalisation, which so sees the whole text and not the parts between them.
        late = {names["eos"], names.get("mask")}
    absorbs = (
        isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.backend.token_to_id(names.get("mask", "")) is None
    )
    added = {
        role: tokenizers.AddedToken(name, special=True, normalized=name in late, lstrip=absorbs and role == "mask")
        for role, name in names.items()
    }
    backend.add_special_tokens(list(added.values()))
    backend.post_processor = _template(tokenizers, loaded)
    roles = {f"{role}_token": token for role, token in added.items()}
    roles |= {"cls_token": added["bos"], "sep_token": added["eos"]} if opening and closing else {}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=loaded.model.max_positions, **roles
    ).save_pretrained(folder)


def _template(tokenizers: Any, loaded: LoadedModel) -> Any:
    dictionary = loaded.task.dictionary
    opening, closing = ([dictionary[index] for index in ids] for ids in loaded.task.special_tokens_around)
    between = [dictionary[index] for index in loaded.task.separator]
    return tokenizers.processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *between, "$B:1", *(f"{name}:1" for name in closing)],
        special_tokens=[(name, dictionary.index(name)) for name in {*opening, *between, *closing}],
    )


def _end_lines(tokenizers: Any, backend: Any, eos: str, drops_last: bool) -> None:
    """A newline is the end token, as in the data."""
    replace = tokenizers.normalizers.Replace
    steps = [replace(tokenizers.Regex("\r\n?"), "\n")]
    steps += [replace(tokenizers.Regex(r"\n\z"), "")] if drops_last else []
    steps += [backend.normalizer] if backend.normalizer else []
    backend.normalizer = tokenizers.normalizers.Sequence([*steps, replace("\n", eos)])


def _join_lines(tokenizers: Any, backend: Any) -> None:
    """A newline is a space, as for a classifier."""
    joining = tokenizers.normalizers.Replace(tokenizers.Regex("[\r\n]"), " ")
    backend.normalizer = tokenizers.normalizers.Sequence([joining, *filter(None, [backend.normalizer])])


def _keep_first_space(tokenizers: Any, backend: Any, tokenizer: Any) -> None:
    """A pipeline decodes a continuation alone and appends it to the prompt, so it must start with its space."""
    decoders = tokenizers.decoders
    if isinstance(tokenizer, SentencePieceTokenizer):
        backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    elif isinstance(tokenizer, WhitespaceTokenizer):
        backend.decoder = decoders.Replace(tokenizers.Regex(r"\A"), " ")


def _word_level(tokenizers: Any, dictionary: Dictionary) -> Any:
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(dictionary.indices, dictionary[dictionary.special("unk")]))


def _words(tokenizers: Any, tokenizer: WhitespaceTokenizer) -> Any:
    backend = _word_level(tokenizers, tokenizer.dictionary)
    spaces = "".join(char for char in map(chr, range(sys.maxunicode)) if char.isspace())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(f"[{spaces}]+"), "removed")
    return backend


def _characters(tokenizers: Any, tokenizer: CharacterTokenizer) -> Any:
    backend = _word_level(tokenizers, tokenizer.dictionary)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def _pieces(tokenizers: Any, tokenizer: SentencePieceTokenizer) -> Any:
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
    if trainer.model_type == trainer.UNIGRAM:
        lowest = min(scores.values())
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
        how = {"unk_token": dictionary[unk], "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(dictionary.indices, merges, **how))
    backend.normalizer = _normalizer(tokenizers, model.normalizer_spec, dictionary)
    decoders = tokenizers.decoders
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * model.normalizer_spec.add_dummy_prefix)
    return backend


def _normalizer(tokenizers: Any, spec: Any, dictionary: Dictionary) -> Any:
    normalizers, eos = tokenizers.normalizers, re.escape(dictionary[dictionary.special("eos")])

    def replace(pattern: str, content: str) -> Any:
        return normalizers.Replace(tokenizers.Regex(pattern), content)

    line = "\ue000"  # stands for a newline, which a character map would turn into a space
    steps = []
    if spec.precompiled_charsmap:
        steps += [replace("\n", line), normalizers.Precompiled(spec.precompiled_charsmap), replace(line, "\n")]
    if spec.remove_extra_whitespaces:
        steps += [replace("^ +| +$", ""), replace(" +", " ")]
    if spec.add_dummy_prefix:  # before each line that has text, but not before the end token's own name
        steps += [normalizers.Prepend(" "), replace("\n", "\n "), replace(rf"^ $|\A (?={eos}\z)", "")]
    if "mask" in dictionary.specials:
        mask = dictionary[dictionary.specials["mask"]]
        steps.append(replace(f" +{re.escape(mask)}", mask))
    return normalizers.Sequence([*steps, replace(" ", SPACE)])
