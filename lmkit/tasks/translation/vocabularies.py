"""Choosing the tokenizers of a source and a target language: a joint one, two separate ones, or a model's own."""

from collections.abc import Callable
from pathlib import Path

from lmkit.data.readers.corpus import Corpus
from lmkit.data.storage.folder import DataFolder, languages_in
from lmkit.data.storage.parallel import Direction, ParallelFolder
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.base import TokenizerMaker
from lmkit.data.tokenizers.counted import CountedConfig
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.translation.options import PairDataConfig, Side

TrainingText = Callable[..., Corpus | None]  # gives the training text of the sides that it is called with


def choose_tokenizers(
    cfg: PairDataConfig, make: TokenizerMaker, direction: Direction, text: TrainingText
) -> dict[Side, Tokenizer]:
    """Return the tokenizer of each side. With `--only-source`, the target has one only if the options give it."""
    is_counted, source = isinstance(make.cfg, CountedConfig), getattr(make.cfg, "tokenizer_source", None)
    _check_target_options(cfg, make, is_counted)
    if source and languages_in(Path(source).expanduser()) and not DataFolder(source).has_dictionary:
        make.is_used = True
        return _checked(cfg, _of_folder(source, direction))
    if source and not cfg.tgtdict:
        target = make(text(*cfg.sides))
        return _checked(cfg, {"source": target._source_side or target.for_sources(), "target": target})

    is_joint = not (is_counted or cfg.tgtdict or cfg.only_source)
    if cfg.joined_dictionary is not None:
        is_joint = cfg.joined_dictionary
    if is_joint:
        return dict.fromkeys(("source", "target"), _joint(cfg, make, text(*cfg.sides)))
    tokenizers: dict[Side, Tokenizer] = {"source": make(text("source"))}
    if cfg.tgtdict or not cfg.only_source:
        if is_counted and not cfg.tgtdict and text("target") is None:
            raise UserError("The target's dictionary is built from the training text. Give --trainpref, or --tgtdict.")
        tokenizers["target"] = make.with_options(**_target_options(cfg, make))(None if cfg.tgtdict else text("target"))
    return tokenizers


def _check_target_options(cfg: PairDataConfig, make: TokenizerMaker, is_counted: bool) -> None:
    if (cfg.nwordstgt > 0 or cfg.thresholdtgt > 0) and not is_counted:
        raise UserError("--nwordstgt and --thresholdtgt are for the whitespace and char tokenizers. Remove them.")
    if cfg.tgtdict and not make.takes("srcdict"):
        raise UserError("This tokenizer has its own dictionary. Remove --tgtdict.")
    if getattr(make.cfg, "keep_newlines", False):
        raise UserError("--keep-newlines does not apply to pairs of texts, which end in the end token. Remove it.")


def _of_folder(path: str, direction: Direction) -> dict[Side, Tokenizer]:
    """Return the tokenizers of a folder of pairs: those of the same languages, or else of its own two."""
    if set(direction) <= set(languages_in(Path(path).expanduser())):
        folder = DataFolder(path)
        return {"source": folder._tokenizer_of(direction.source), "target": folder._tokenizer_of(direction.target)}
    folder = ParallelFolder(path)
    source, target = folder.direction
    notice(f"The source gets the tokenizer of {source}, and the target that of {target}.")
    return {"source": folder.source_tokenizer(), "target": folder.tokenizer()}


def _checked(cfg: PairDataConfig, tokenizers: dict[Side, Tokenizer]) -> dict[Side, Tokenizer]:
    """Return trained tokenizers, unless `--joined-dictionary` asks for what they cannot give."""
    if cfg.joined_dictionary and tokenizers["source"].dictionary.difference(tokenizers["target"].dictionary):
        raise UserError("The given tokenizer has a dictionary for each side. Remove --joined-dictionary.")
    return tokenizers


def _joint(cfg: PairDataConfig, make: TokenizerMaker, corpus: Corpus | None) -> Tokenizer:
    """Return one tokenizer for both sides. As in fairseq, the source's options apply, or else `--tgtdict`."""
    if cfg.nwordstgt > 0 or cfg.thresholdtgt > 0:
        notice("--nwordstgt and --thresholdtgt change nothing: a joined dictionary follows those of the source.")
    if not cfg.tgtdict:
        return make(corpus)
    if make.cfg.srcdict not in (None, cfg.tgtdict):
        raise UserError("--joined-dictionary takes one dictionary. Give --srcdict or --tgtdict, and not both.")
    return make.with_options(srcdict=cfg.tgtdict)(corpus)


def _target_options(cfg: PairDataConfig, make: TokenizerMaker) -> dict[str, object]:
    """Return the tokenizer's options that differ for the target side."""
    if not isinstance(make.cfg, CountedConfig):
        return {"srcdict": cfg.tgtdict} if cfg.tgtdict else {}
    if cfg.tgtdict:
        if cfg.nwordstgt > 0 or cfg.thresholdtgt > 0:
            notice("--nwordstgt and --thresholdtgt change nothing: a --tgtdict is used as it is.")
        return {"srcdict": cfg.tgtdict, "nwordssrc": -1, "thresholdsrc": 0}
    size = cfg.nwordstgt if cfg.nwordstgt > 0 else cfg.vocab_size or -1
    return {"srcdict": None, "nwordssrc": size, "thresholdsrc": cfg.thresholdtgt}
