"""Preprocessing for `token_classification`: encoding sentences, and storing each word's first token and its tag.

A split has these arrays, with a row for each sentence:

    SPLIT          the token ids
    SPLIT.firsts   the index of each word's first token
    SPLIT.tags     each word's tag as an index into SPLIT.tagset, or IGNORE
    SPLIT.spans    each word's start and end in the text
    SPLIT.source   the sentence's id, line and text, as JSON

SPLIT.tagset has a row for each tag's name. Since each split names its own tags, it may have some that a model lacks.
"""

import collections
import json
from collections.abc import Iterator

import numpy as np

from lmkit.data.datasets.base import IGNORE
from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.models.heads import LABELS
from lmkit.tasks.common.reading import required_input_files
from lmkit.tasks.token_classification.formats import SentenceFile, open_sentences
from lmkit.tasks.token_classification.options import TaggedDataConfig
from lmkit.tasks.token_classification.tags import entities_of, marks_entities, sorted_tags, without_prefix
from lmkit.tasks.token_classification.words import encode_words, joined, split_words

MAX_TAGS = 10_000
_SHOWN_WORDS = 8  # of a file's first sentence
_MANY_WORDS = 300  # a file that is one sentence of more words has probably lost its boundaries


def preprocess_tagged(cfg: TaggedDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the sentences of all splits, and write the data folder."""
    files = required_input_files(cfg, out)
    model_tags = json.loads(out.earlier_assets.get(LABELS, b"[]")) if out.for_predicting else None
    splits = {name: [open_sentences(file, cfg, model_tags) for file in group] for name, group in files.items()}

    def training_texts() -> Iterator[str]:
        for source in splits["train"]:
            yield from (each.words if isinstance(each.words, str) else " ".join(each.words) for each in source)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    found = {name: _write(out, name, sources, tokenizer) for name, sources in splits.items()}
    if not out.for_predicting:
        named = next(iter(splits.values()))[0].tag_names
        out.add_asset(LABELS, json.dumps(_tagset(found, named, out)).encode())


def _tagset(found: dict[str, dict[str, str]], named: list[str], out: FolderWriter) -> list[str]:
    """Return the tags that a model of this data gets, and report on them.

    `found` has each new split's tags with their first locations. `named` are those of `--labels` or of a Parquet file.
    """
    kept = out.kept_splits(found)
    earlier: list[str] = json.loads(out.earlier_assets.get(LABELS, b"[]")) if kept else []
    places = {tag: where for tags in reversed(found.values()) for tag, where in tags.items()}
    if "train" in kept:
        tagset = earlier
    elif "train" in found:
        tagset = named + sorted_tags(found["train"].keys() - set(named))
    else:
        tagset = named + sorted_tags({*earlier, *places} - set(named))
    if "train" in found and len(tagset) < 2:
        raise UserError(f"{places[tagset[0]]}: every word has the tag {tagset[0]!r}. See --tag-column.")
    if tagset:
        metric = "F1 over entities" if marks_entities(tagset) else "accuracy, since they have no prefixes such as B-"
        notice(f"{len(tagset):,} tags, scored by {metric}: {excerpt(' '.join(tagset), 200)}")
    if marks_entities(tagset):
        for tag in without_prefix(places)[:5]:
            warn(f"{places[tag]}: the tag {excerpt(tag)} has no prefix such as B-, and marks entities of that name.")
    return tagset


def _show_start(where: str, words: list[str], tags: list[str | None]) -> None:
    """Print the start of a file's first sentence, so that a wrong choice of columns can be seen."""
    shown = [word if tag is None else f"{word}/{tag}" for word, tag in zip(words[:_SHOWN_WORDS], tags, strict=False)]
    notice(f"{where}: the first sentence starts with {excerpt(' '.join(shown), 200)}")


def _write(out: FolderWriter, split: str, sources: list[SentenceFile], tokenizer: Tokenizer) -> dict[str, str]:
    """Encode and store a split, and print its size. Returns its tags, each with the place where it first occurs."""
    sides = {"firsts": np.int32, "tags": np.int32, "spans": np.int32, "source": np.uint8}
    arrays = {split: None} | {f"{split}.{name}": dtype for name, dtype in sides.items()}
    numbers: dict[str, int] = {}
    places: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    untagged, unk = Findings(), tokenizer.dictionary.specials.get("unk", -1)
    with row_writers(out, arrays) as (all_ids, all_firsts, all_tags, all_spans, all_sources):
        for source in sources:
            before = counts.copy()
            for line, name, given, tags in source:
                text, spans = (given, split_words(given, tokenizer)) if isinstance(given, str) else joined(given)
                ids, firsts = encode_words([text[start:end] for start, end in spans], tokenizer)
                tags = tags or [None] * len(spans)
                if counts["sentences"] == before["sentences"]:
                    _show_start(source.file.place(line), [text[start:end] for start, end in spans], tags)
                for tag in tags:
                    if tag is not None and tag not in numbers:
                        numbers[tag], places[tag] = len(numbers), source.file.place(line)
                if len(numbers) > MAX_TAGS:
                    raise UserError(f"{source.file.place(line)}: there are over {MAX_TAGS:,} tags. See --tag-column.")
                known = [tag for tag in tags if tag is not None]
                if len(known) < len(tags):
                    untagged.add("a word without a tag", source.file.place(line), len(tags) - len(known))
                all_ids.add(ids)
                all_firsts.add(firsts)
                all_tags.add([IGNORE if tag is None else numbers[tag] for tag in tags])
                all_spans.add([position for span in spans for position in span])
                all_sources.add(json.dumps({"id": name or str(counts["sentences"]), "line": line, "text": text}))
                counts.update(sentences=1, words=len(spans), tagged=len(known), unknown=ids.count(unk))
                counts["entities"] += len(entities_of(known))
            source.report()
            if counts["sentences"] == before["sentences"]:
                raise UserError(f"{source.file.name} has no sentences. See --input-format.")
            added = counts - before
            if added["sentences"] == 1 and added["words"] > _MANY_WORDS and not isinstance(given, str):
                warn(
                    f"{source.file.name} is read as one sentence of {added['words']:,} words. Put a blank line after "
                    "each sentence, or name the column of their ids with --sentence-column."
                )
            if counts["tagged"] == before["tagged"] and not split.startswith("test"):
                raise UserError(
                    f"{source.file.name} has no tags. Name their column with --tag-column, or give the file as "
                    "--testpref. Columns must have tabs or spaces between them."
                )
    out.add_rows(f"{split}.tagset", numbers or [""], np.uint8)
    summary = f"{split}: {counts['sentences']:,} sentences, {counts['words']:,} words"
    if marks_entities(numbers):
        summary += f", {counts['entities']:,} entities"
    notice(f"{summary}, {counts['unknown']:,} unknown tokens" if counts["unknown"] else summary)
    if numbers:
        untagged.report(warn, f"{split} has words that are neither trained on nor scored")
    return places
