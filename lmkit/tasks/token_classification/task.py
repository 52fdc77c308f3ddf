"""Tagging each word of a sentence, as for named entities, chunks and parts of speech."""

import itertools
import json
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.config.fields import listing_option, split_listing
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.data.datasets.word_windows import StoredSentences, Tagged, WordWindows, by_sentence
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.models.heads import LABELS, Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS, SupervisedConfig, SupervisedTask
from lmkit.tasks.token_classification import tags
from lmkit.tasks.token_classification.options import TaggedDataConfig
from lmkit.tasks.token_classification.reader import preprocess_tagged


@dataclass
class TokenClassificationConfig(SupervisedConfig):
    """The options of the task `token_classification`."""

    doc_stride: int = option(
        128,
        "the number of tokens by which consecutive windows of a long sentence overlap; at most half a window is used",
        min=0,
    )
    tag_map: str = listing_option(
        "",
        "rename the data's labels or tags, as in person=PER,group=ORG, to match a model's or to merge them; "
        "product=O leaves a kind of entity out",
        pairs=True,
    )

    def new_names(self) -> dict[str, str]:
        """Return `--tag-map` as a dict from the data's names to the new ones."""
        pairs = [[name.strip() for name in pair.split("=")] for pair in split_listing(self.tag_map) if pair]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise UserError(f"--tag-map is {self.tag_map!r}. Write pairs of names, as in person=PER,location=LOC.")
        return dict(pairs)


@register_task(
    "token_classification",
    dataclass=TokenClassificationConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "token_classification"},
)
class TokenClassificationTask(SupervisedTask):
    """Predict a tag for each word: named entities, chunks or parts of speech.

    A long sentence is read in overlapping windows; see `WordWindows`. The arguments are those of `Task`.
    """

    cfg: TokenClassificationConfig
    preprocess_config = TaggedDataConfig

    def __init__(self, cfg: TokenClassificationConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self._use_tags(json.loads(self.assets.get(LABELS, b"[]")))

    def _use_tags(self, names: list[str]) -> None:
        """Set the names of the model's classes."""
        self.tagset, self.heads = names, Heads(token_classes=len(names), vocabulary=False, span=False)
        self.goal = ("f1" if tags.marks_entities(names) else "accuracy", True)
        if names:
            self.assets[LABELS] = json.dumps(names).encode()

    @classmethod
    def preprocess(cls, cfg: TaggedDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_tagged(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: TokenClassificationConfig) -> Self:
        task = super().setup(cfg)
        if not any(name.endswith(".tagset") for name in task.folders[0].splits()):
            raise UserError(f"{cfg.data} has no tags. Make it with lmkit-preprocess --task token_classification.")
        new_names = cfg.new_names()
        if unused := new_names.keys() - {*task.tagset, *(tags.split_tag(tag)[1] for tag in task.tagset)}:
            warn(f"--tag-map names {', '.join(sorted(unused))}, and the data has {_listed(task.tagset)}.")
        task._use_tags(list(dict.fromkeys(tags.renamed(tag, new_names) for tag in task.tagset)))
        return task

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Take over a trained tagger's tags: always to evaluate it, and to fine-tune it if it has all of the data's."""
        theirs: list[str] = json.loads(assets.get(LABELS, b"[]"))
        ours = tags.as_in(theirs, self.tagset)
        if not theirs or not (exactly or set(ours) <= set(theirs)):
            return
        their_labels, our_labels = ({tags.split_tag(tag)[1] for tag in each} - {""} for each in (theirs, ours))
        if theirs == [f"LABEL_{index}" for index in range(len(ours))] and not their_labels & our_labels:
            notice(f"{source} has no names for its tags, so they are taken to be {_listed(ours)}, in this order.")
        elif their_labels & our_labels or not our_labels:
            self._use_tags(theirs)
        else:
            raise UserError(
                f"{source} has the tags {_listed(theirs)}, and the data {_listed(ours)}. Give the model's name for "
                f"each of the data's labels, as in --tag-map {min(our_labels)}={min(their_labels, default='O')}."
            )

    def _gold_tagset(self, split: Split) -> list[str]:
        """Return the split's own tags, which its stored numbers stand for, as the model spells them."""
        stored, new_names = self.folder(split).open(f"{split.name}.tagset"), self.cfg.new_names()
        return tags.as_in(self.tagset, (tags.renamed(stored.text(row), new_names) for row in range(len(stored))))

    def load_dataset(self, split: Split) -> WordWindows:
        cfg, folder = self.cfg, self.folder(split)
        tokens = folder.open(split.name, len(self.dictionary))
        if not folder.has(f"{split.name}.tagset"):
            raise UserError(f"{folder.path} has no tags. Make it with lmkit-preprocess --task token_classification.")
        stored = StoredSentences(tokens, folder.open(f"{split.name}.firsts"), folder.open(f"{split.name}.tags"))
        numbers, gold = {tag: number for number, tag in enumerate(self.tagset)}, self._gold_tagset(split)
        if unknown := tags.sorted_tags(set(gold) - numbers.keys() - {""}):
            outcome = "are not trained on" if split.training else "count as misses, and are left out of the loss"
            warn(f"{split.name}: the model lacks the tags {_listed(unknown)}. Their words {outcome}. See --tag-map.")
        classes = np.array([numbers.get(tag, IGNORE) for tag in gold])
        chosen = self.chosen_examples(len(tokens), split)
        windows = WordWindows(
            stored, chosen, classes, self.special_tokens_around, cfg.tokens_per_sample, cfg.doc_stride
        )
        windows.pad = self.dictionary.pad
        return windows

    def evaluate(self, split: Split, predictions: Mapping[int, Tagged]) -> Mapping[str, float]:
        stored, names = self.folder(split).open(f"{split.name}.tags"), self._gold_tagset(split)
        golds, guesses = [], []
        for sentence in by_sentence(predictions[index] for index in sorted(predictions)):
            pairs = zip(stored[sentence.sentence][sentence.words].tolist(), sentence.classes, strict=True)
            scored = [(gold, guess) for gold, guess in pairs if gold != IGNORE]
            golds.append([names[gold] for gold, _ in scored])
            guesses.append([self.tagset[guess] for _, guess in scored])
        metrics = tags.entity_metrics(golds, guesses) if tags.marks_entities(self.tagset) else {}
        return metrics | {"accuracy": tags.accuracy(golds, guesses)}

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        parts = predictor.run_in_parts()
        for split, first_part in itertools.islice(parts, 1):
            # A sentence's windows may lie in two parts, so all parts are read as one stream.
            all_parts = itertools.chain([first_part], (part for _, part in parts))
            sources, spans = (self.folder(split).open(f"{split.name}.{name}") for name in ("source", "spans"))
            is_word_by_word = tags.OUTSIDE not in self.tagset and not tags.marks_entities(self.tagset)
            for found in by_sentence(part[index] for part in all_parts for index in sorted(part)):
                source = json.loads(sources.text(found.sentence))
                word_spans = spans[found.sentence].reshape(-1, 2)[found.words].tolist()
                yield source | self._prediction(source["text"], word_spans, found, is_word_by_word)

    def _prediction(self, text: str, spans: list[list[int]], found: Tagged, is_word_by_word: bool) -> dict[str, Any]:
        """Return a sentence's words, tags and entities. With `is_word_by_word`, each word is an entity of its own."""
        predicted = [self.tagset[number] for number in found.classes]
        if is_word_by_word:
            marked = [tags.Entity(tag, index, index + 1) for index, tag in enumerate(predicted)]
        else:
            marked = tags.entities_of(predicted)
        entities = []
        for label, first_word, end_word in marked:
            start, end = spans[first_word][0], spans[end_word - 1][1]
            score = statistics.fmean(found.scores[first_word:end_word])
            entities.append({"text": text[start:end], "label": label, "start": start, "end": end, "score": score})
        return {"entities": entities, "words": [text[start:end] for start, end in spans], "tags": predicted}

    def fingerprint(self, split: str) -> dict[str, Any]:
        return super().fingerprint(split) | {"doc_stride": self.cfg.doc_stride, "tag_map": self.cfg.tag_map}

    def describe(self, batch: Batch, row: int) -> str:
        inputs = batch["net_input"]
        symbols = [self.dictionary[token] for token in inputs["src_tokens"][row, : inputs["src_lengths"][row]].tolist()]
        for position, target in zip(batch["positions"][row].tolist(), batch["target"][row].tolist(), strict=True):
            if target != IGNORE:
                symbols[position] = f"[{symbols[position]}\u2192{self.tagset[target]}]"
        return " ".join(symbols)


def _listed(names: list[str]) -> str:
    return excerpt(" ".join(names), 200)
