"""The task `translation`: writing a target text for a source text, as in translating or summarising."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lmkit.config import option
from lmkit.data.datasets.base import Batch, Dataset, Subset
from lmkit.data.storage.folder import MANIFEST, DataFolder, dictionary_name, shard_paths
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.parallel import ParallelFolder, holds_pairs
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.stored import are_same, source_assets
from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.messages import notice
from lmkit.metrics import Mean, Scores
from lmkit.ownership import note_input
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.seq2seq import Seq2SeqConfig, Seq2SeqTask
from lmkit.tasks.translation.dataset import Pairs, SideFormat, TranslationDataset, open_pairs
from lmkit.tasks.translation.evaluation import (
    UNKNOWN_IN_HYPOTHESIS,
    UNKNOWN_IN_REFERENCE,
    EvaluationConfig,
    Evaluator,
    report_unused_options,
)
from lmkit.tasks.translation.options import SOURCE_PREFIX, PairDataConfig
from lmkit.tasks.translation.prefix import encode_text, ids_before_stored, is_stored_with, warn_of_unknown_symbols
from lmkit.tasks.translation.reader import preprocess_pairs
from lmkit.tasks.translation.selection import usable_pairs
from lmkit.tasks.translation.tables import IDS

TRAINING_DEFAULTS = {
    "arch": "transformer_small",
    "criterion": "label_smoothed_cross_entropy",
}
_TOKENS_FROM_SCRATCH = 2_750_000  # the source tokens that a new model reads by default, which takes about 700 updates
_MOST_DEFAULT_EPOCHS = 100


@dataclass
class TranslationConfig(EvaluationConfig, Seq2SeqConfig):
    """The options of the task `translation`."""

    source_lang: str | None = option(None, "the language to translate from (default: as the data was preprocessed)")
    target_lang: str | None = option(None, "the language to translate into (default: as the data was preprocessed)")
    source_prefix: str | None = option(
        None, 'a text that goes before every source, such as T5\'s "summarize: " (default: that of the data or model)'
    )
    truncate_source: bool = option(False, "cut the end off a source that is longer than --max-source-positions")
    skip_invalid_size_inputs_valid_test: bool = option(False, "leave pairs that are too long out of validation")
    keep_empty_pairs: bool = option(False, "train on pairs whose source or target is empty too, as fairseq does")
    upsample_primary: int = option(
        1, "if the training data has further parts (train1, train2, ...), repeat the first N times an epoch", min=-1
    )


@register_task("translation", dataclass=TranslationConfig, defaults=TRAINING_DEFAULTS)
class TranslationTask(Seq2SeqTask):
    """Translation, summarisation, or any other task whose examples are pairs of a source and a target text.

    The arguments are those of `Task`.
    """

    cfg: TranslationConfig
    preprocess_config = PairDataConfig
    default_epochs = 3
    higher_is_better = (*Seq2SeqTask.higher_is_better, "bleu", "rouge1", "rouge2", "rougeL")

    def __init__(self, cfg: Any, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self._predicting: Search | None = None  # the options of decoding, while `predict` runs
        self._has_cut_text = False
        self._checked_prefix = ""

    @classmethod
    def preprocess(cls, cfg: Any, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_pairs(cfg, make_tokenizer, out)

    @classmethod
    def open_folders(cls, cfg: Any) -> list[DataFolder]:
        if not cfg.data:
            return super().open_folders(cfg)
        return [ParallelFolder(path, cfg.source_lang, cfg.target_lang) for path in shard_paths(cfg.data)]

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        first, *others = map(_as_parallel, cls.open_folders(cfg))
        cfg.source_lang, cfg.target_lang = first.direction  # so that the checkpoint records them
        source, target, assets = first.source_tokenizer(), first.tokenizer(), first.assets()
        for folder in (first, *others):
            note_input(folder.path / MANIFEST)
            for language in folder.direction:
                note_input(folder.path / dictionary_name(language))
        for shard in others:
            if shard.has_dictionary and (difference := _difference(shard, source, target)):
                raise UserError(
                    f"The shards {first.path} and {shard.path} have different dictionaries: {difference}. "
                    f"Preprocess the later ones with --tokenizer {first.path}."
                )
        if not are_same(source, target.for_sources()):
            assets |= source_assets(source)
        if cfg.source_prefix is None and SOURCE_PREFIX in assets:
            cfg.source_prefix = assets[SOURCE_PREFIX].decode(errors="replace")
        report_unused_options(cfg)
        task = cls(cfg, target, assets)
        task._record_prefix()
        if cfg.decodes_in_validation:
            _ = task._evaluator  # a wrong option or a missing library shows now, and not in the first validation
        return task

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Check the model's source dictionary, and take over its `--source-prefix` unless there is another."""
        super().adopt(assets, source, exactly)
        if self.cfg.source_prefix is None and SOURCE_PREFIX in assets:
            self.cfg.source_prefix = assets[SOURCE_PREFIX].decode(errors="replace")
            self._record_prefix()

    def _record_prefix(self) -> None:
        """Keep the prefix among the assets too, since resuming and fine-tuning do not inherit a task's options."""
        if self.cfg.source_prefix is not None:
            self.assets[SOURCE_PREFIX] = self.cfg.source_prefix.encode()

    def _prefix(self) -> str:
        """Return `--source-prefix`, or "". The first call warns if the dictionary lacks some of it."""
        prefix = self.cfg.source_prefix or ""
        if prefix and prefix != self._checked_prefix:
            self._checked_prefix = prefix
            warn_of_unknown_symbols(prefix, self.source_tokenizer)
        return prefix

    def _source_limit(self) -> int | None:
        """Return the length to which `--truncate-source` cuts a source, or None without that flag."""
        prefix = encode_text(self.source_tokenizer, self._prefix().rstrip(" "))
        if len(prefix) + sum(map(len, self.source_special_tokens_around)) >= self.max_source_positions:
            raise UserError(f"--max-source-positions {self.max_source_positions} leaves no room for text. Raise it.")
        return self.max_source_positions if self.cfg.truncate_source else None

    def encode(self, text: str) -> list[int]:
        """Return the ids of a source text, with its prefix and special tokens. `--truncate-source` applies."""
        ids, limit = super().encode(self._prefix() + text), self._source_limit()
        if limit is None or len(ids) <= limit:
            return ids
        if not self._has_cut_text:
            self._has_cut_text = True
            notice(
                f"--truncate-source cuts a source of {len(ids):,} tokens to {limit:,}, and any other that is longer."
            )
        after = self.source_special_tokens_around[1]
        return ids[: limit - len(after)] + after

    def pairs(self, split: Split) -> Pairs:
        """Return all the stored pairs of a split, as ids with their special tokens. No pair is left out."""
        folder = _as_parallel(self.folder(split))
        names = folder.parts(split.name) if split.combine else [split.name]
        if split.training and len(names) > 1:
            names = [split.name] * max(self.cfg.upsample_primary - 1, 0) + names
        elif split.training and self.cfg.upsample_primary > 1:
            notice(f"--upsample-primary changes nothing, since there is no {split.name}1.")
        target = SideFormat(len(self.dictionary), *self.special_tokens_around)
        return open_pairs(folder, names, self._source_format(folder, names), target)

    def _source_format(self, folder: ParallelFolder, splits: Sequence[str]) -> SideFormat:
        (before, after), prefix = self.source_special_tokens_around, self._prefix()
        is_prefixed = all(is_stored_with(folder, folder.source_side(split), prefix) for split in splits)
        if prefix and not is_prefixed:
            before = [*before, *ids_before_stored(prefix, self.source_tokenizer, folder)]
        return SideFormat(len(self.source_dictionary), before, after, self._source_limit(), is_prefixed)

    def load_dataset(self, split: Split) -> Dataset:
        pairs = self.pairs(split)
        if self._predicting:
            pairs = Pairs(pairs.sources, None)
        elif pairs.targets is None:
            raise UserError(f"The split {split.name!r} has no {self.cfg.target_lang} texts, so it can only be decoded.")
        kept = usable_pairs(
            pairs,
            "The input" if self._predicting else split.name,
            (self.max_source_positions, self.max_target_positions),
            skips_long=split.training or self.cfg.skip_invalid_size_inputs_valid_test,
            skips_empty=split.training and not self.cfg.keep_empty_pairs,
        )
        pads = (self.source_dictionary.pad, self.dictionary.pad)
        dataset = TranslationDataset(pairs, pads, self.decoder_start, self.dictionary.eos)
        return dataset if kept is None else Subset(dataset, kept)

    def _epochs_from_scratch(self, split: str) -> int:
        """Return more epochs for a small corpus, which would otherwise end after a handful of updates."""
        tokens = int(self.pairs(Split(split, combine=True)).sources.sizes.sum())
        return min(max(round(_TOKENS_FROM_SCRATCH / max(tokens, 1)), self.default_epochs), _MOST_DEFAULT_EPOCHS)

    def _flag_for_metric(self, metric: str) -> str | None:
        if type(self).evaluate is not TranslationTask.evaluate:  # a plugin may compute the metric in its own way
            return None
        if metric == "bleu" and not self.cfg.eval_bleu:
            return "--eval-bleu"
        return "--eval-rouge" if metric in ("rouge1", "rouge2", "rougeL") and not self.cfg.eval_rouge else None

    def fingerprint(self, split: str) -> dict[str, Any]:
        options = ("source_lang", "target_lang", "source_prefix", "truncate_source", "keep_empty_pairs")
        data = [
            folder.open(name).fingerprint
            for folder in map(_as_parallel, self.folders)
            for part in folder.parts(split)
            for language in folder.direction
            if (name := folder.side(part, language))
        ]
        return {name: getattr(self.cfg, name) for name in options} | {
            "data": data,
            "upsample_primary": max(self.cfg.upsample_primary, 1),
            "max_source_positions": self.cfg.max_source_positions,
            "max_target_positions": self.cfg.max_target_positions,
        }

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.cfg, self.cfg.target_lang)

    def score(self, criterion: Any, model: Any, batch: Batch) -> Scores:
        """Return the criterion's scores. With `--eval-bleu`, validation adds each source's hypotheses to them."""
        if self._predicting:  # there are no targets to compute a loss of
            return Scores({"loss": Mean(0.0, 0)}, predictions=self.search_batch(model, batch, self._predicting))
        scores = super().score(criterion, model, batch)
        if self.cfg.decodes_in_validation and not model.training:
            scores.predictions = self.search_batch(model, batch, self._evaluator.search)
        return scores

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        if not self.cfg.decodes_in_validation:
            return {}
        pairs = self.pairs(split)
        hypotheses = [self._text(best.tokens, UNKNOWN_IN_HYPOTHESIS) for best, *_ in predictions.values()]
        return self._evaluator.metrics(hypotheses, [self.references(pairs, index) for index in predictions])

    def references(self, pairs: Pairs, index: int) -> list[str]:
        """Return the references of one pair: the texts as the user gave them, or else its decoded target.

        In a decoded target, a word that the dictionary lacks is written so that no hypothesis matches it.
        """
        assert pairs.targets is not None
        return pairs.targets.raw(index) or [self._text(pairs.targets[index].tolist(), UNKNOWN_IN_REFERENCE)]

    def _text(self, ids: Sequence[int], unknown: str) -> str:
        """Return the text of target ids, with the word `unknown` for the unknown token."""
        text, specials = self.decode(ids), self.dictionary.specials
        return text.replace(self.dictionary[specials["unk"]], unknown) if "unk" in specials else text

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        from lmkit.generation.beam import report_cuts

        self._read_as_predictor_says(predictor)
        self._predicting, cut, total = self.search_options, 0, 0
        for split, predictions in predictor.run_in_parts():
            sources = self.pairs(split).sources
            folder = _as_parallel(self.folder(split))
            name = f"{folder.source_side(split.name)}.{IDS}"
            ids = folder.open(name) if folder.has(name) else None
            for index, hypotheses in predictions.items():
                row: dict[str, Any] = {"id": index if ids is None else ids.text(index)}
                if raw := sources.raw(index):
                    row["source"] = raw[0]
                is_empty = bool(sources.stored_sizes[index] == 1)
                texts = ["" if is_empty else self.decode(each.tokens) for each in hypotheses]
                yield row | {"translation": texts[0]} | ({"alternatives": texts[1:]} if texts[1:] else {})
                cut, total = cut + (hypotheses[0].is_cut and not is_empty), total + 1
        report_cuts(cut, total)

    def _read_as_predictor_says(self, predictor: Predictor) -> None:
        """Give the task and the reader of `lmkit-predict` the same languages and prefix. The user's flags win."""
        cfg, options = self.cfg, predictor.options
        if options.source_prefix is not None:
            cfg.source_prefix = options.source_prefix
        if options.source_lang or options.target_lang:
            cfg.source_lang, cfg.target_lang = options.source_lang, options.target_lang
        if holds_pairs(path := options.testpref[0]):
            folder = ParallelFolder(path, cfg.source_lang, cfg.target_lang)
            if difference := _difference(folder, self.source_tokenizer, self.tokenizer):
                raise UserError(f"{path} has other dictionaries than the model: {difference}. Give the raw file.")
            return
        cfg.source_lang, cfg.target_lang = cfg.source_lang or "source", cfg.target_lang or "target"
        languages = {"source_lang": cfg.source_lang, "target_lang": cfg.target_lang}
        predictor.options = dataclasses.replace(options, only_source=True, source_prefix=cfg.source_prefix, **languages)


def _as_parallel(folder: DataFolder) -> ParallelFolder:
    assert isinstance(folder, ParallelFolder)
    return folder


def _difference(folder: ParallelFolder, source: Tokenizer, target: Tokenizer) -> str | None:
    """Describe how a folder's dictionaries differ from those of two tokenizers. Added special tokens do not count."""
    for ours, theirs in ((source, folder.source_tokenizer()), (target, folder.tokenizer())):
        theirs.dictionary.adopt_specials(ours.dictionary)
        if difference := ours.dictionary.difference(theirs.dictionary):
            return difference
    return None
