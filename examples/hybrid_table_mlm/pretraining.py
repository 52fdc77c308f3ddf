"""The `hybrid_table_mlm` task: its options, its preprocessing and its dataset."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import lmkit

from .display import show
from .evidence import TextEncoder
from .linked_tables import TablesConfig, read_tables
from .mining import Miner
from .records import RecordWriter, texts_of
from .sampling import SPECIAL_TOKENS, Budget, HybridExamples
from .shards import read_records

QUESTION = "[QUESTION]"

Records = Callable[[], Iterable[tuple[str, Any]]]


@dataclass
class RecordsConfig(TablesConfig):
    """Input: --tables with --passages, or ReasonBERT's records as --trainpref (tar shards or JSON Lines)"""

    bad_records: Literal["error", "skip"] = lmkit.option(
        "error",
        "what to do with unreadable records and damaged shards: error stops, and skip leaves them out with a warning",
    )


@dataclass
class HybridConfig(lmkit.MaskingConfig, lmkit.TaskConfig):
    tokens_per_sample: int = lmkit.option(
        512, "the most tokens of a sample; its sentence, tables and passages are shortened to fit", min=32
    )
    max_query_length: int = lmkit.option(
        100, "the most tokens of the query, which is the sentence in which an entity is hidden", min=4
    )
    max_evidence_length: int = lmkit.option(
        200,
        "the most tokens of the table or passage that holds the answer, in a sample with two of them; a single one "
        "may have twice as many",
        min=10,
    )
    max_cell_length: int = lmkit.option(20, "the most tokens that a sample keeps of each table cell", min=1)
    max_columns: int = lmkit.option(5, "the most columns that a sample keeps of a table", min=3, max=128)
    all_targets: bool = lmkit.option(
        False, "train on every mention of the answer in a sample's tables and passages, not only on the first"
    )
    row_column_loss: Literal["mean", "max", "none"] = lmkit.option(
        "mean",
        "also train the model to choose the answer's row and column: mean scores a row or column by the mean of its "
        "cells, max by its best cell, and none turns this loss off",
    )
    token_types: bool = lmkit.option(True, "tell the model each token's segment, row, column and rank")

    @property
    def budget(self) -> Budget:
        """The size limits of a sample's sentence, tables and passages, scaled down to fit `--tokens-per-sample`."""
        share = min(
            (self.tokens_per_sample - SPECIAL_TOKENS) / (self.max_query_length + 2 * self.max_evidence_length), 1
        )
        query, evidence = max(int(self.max_query_length * share), 1), int(self.max_evidence_length * share)
        if evidence < 2 * self.max_columns:
            raise lmkit.UserError(
                f"An evidence of {evidence} tokens has no room for two rows of --max-columns {self.max_columns}. "
                "Raise --tokens-per-sample or --max-evidence-length."
            )
        return Budget(query, evidence, self.max_cell_length, self.max_columns)


@lmkit.register_task(
    "hybrid_table_mlm",
    dataclass=HybridConfig,
    defaults={"arch": "tapas_small", "criterion": "hybrid_table_mlm", "dataset.batch_size": 16},
)
class HybridTableTask(lmkit.MaskingTask):
    """ReasonBERT's pretraining: find an entity that is hidden in a sentence, and predict masked tokens.

    The sentence is the query. The entity is to be found in the evidence, which is a table, passages, or both.
    """

    cfg: HybridConfig
    preprocess_config = RecordsConfig
    fine_tuning_rate = 0.5  # this is more pretraining, and its heads are new

    def __init__(self, cfg: HybridConfig, tokenizer: lmkit.Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.dictionary.add_special("question", QUESTION)

    @classmethod
    def preprocess(cls, cfg: RecordsConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter) -> None:
        """Write a data folder of sentences, each with the tables and passages that mention two of its entities.

        These records are read from ReasonBERT's files, or mined from `--tables` and `--passages`.
        """
        unreadable, files = lmkit.Findings(places=20), lmkit.input_files(cfg, out.scratch)
        if bool(files) == bool(cfg.tables) or bool(cfg.tables) != bool(cfg.passages):
            raise lmkit.UserError("Give either --tables with --passages, or the authors' records as --trainpref.")
        splits: dict[str, Records] = {name: functools.partial(read_records, files[name], unreadable) for name in files}
        texts = lmkit.corpus_of(lambda: texts_of(read_records(files["train"], lmkit.Findings())))
        miner = None
        if cfg.tables:
            repairs = lmkit.Findings()
            table_files, passage_files = (lmkit.named_files(f, cfg, out.scratch) for f in (cfg.tables, cfg.passages))
            tables = read_tables(table_files, passage_files, repairs, cfg)
            repairs.report(lmkit.warn, "In the tables")
            passages = {link: text for table in tables.values() for link, text in table.passages.items()}
            lmkit.notice(f"Mining {len(tables):,} tables and {len(passages):,} passages.")
            miner = Miner(tables, cfg.valid_share, cfg.seed)
            names = ["train", "valid"] if cfg.valid_share else ["train"]
            splits = {name: functools.partial(miner.records, name) for name in names}
            rows = [" ".join(row) for table in tables.values() for row in table.texts]
            texts = lmkit.corpus_of(lambda: [*passages.values(), *rows])
        out.use_tokenizer(tokenizer := make_tokenizer(texts if "train" in splits else None))
        empty = [name for name, records in splits.items() if not _write(out, name, records, tokenizer, unreadable)]
        if miner:
            miner.skipped.report(lmkit.notice, "Not made into records")
        if unreadable and cfg.bad_records == "error":
            raise lmkit.UserError(f"Some input cannot be read:{unreadable}\nMend it, or add --bad-records skip.")
        unreadable.report(lmkit.warn, "Skipped")
        if empty == ["valid"] and miner:
            lmkit.warn("No record is held out. Raise --valid-share, or train with --disable-validation.")
        elif empty:
            raise lmkit.UserError(f"{empty[0]} has no record in which a query and its evidence share two entities.")

    @property
    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample

    def load_dataset(self, split: lmkit.Split) -> HybridExamples:
        folder = self.folder(split)
        if folder.has(split.name) and not folder.has(f"{split.name}.record"):
            raise lmkit.UserError(
                f"{folder.path} has no records. Make it with lmkit-preprocess --task hybrid_table_mlm."
            )
        masker = lmkit.Masker(self.cfg, self.tokenizer)
        return HybridExamples(folder, split.name, self.dictionary, masker, self.cfg.budget)

    def describe(self, batch: lmkit.Batch, row: int) -> str:
        """Return a sample as readable text, with its table drawn and its questions, answers and masks marked."""
        inputs = batch["net_input"]
        tokens, target = inputs["src_tokens"][row, : inputs["src_lengths"][row]], batch["target"][row]
        names = {}
        for place in np.flatnonzero(target != lmkit.IGNORE).tolist():
            shown, original = (self.tokenizer.decode([ids[place]]).strip() for ids in (tokens, target))
            names[place] = f"[{shown}→{original}]"
        names |= dict.fromkeys(np.flatnonzero(tokens == self.dictionary.special("question")).tolist(), QUESTION)
        answers = [(f"{number}:", first, last) for number, first, last, _ in batch["answers"][row].tolist() if first]
        for number, (place, _) in enumerate(batch["questions"][row].tolist(), 1):
            answered = any(label == f"{number}:" for label, *_ in answers)
            names[place] = f"[QUESTION {number}{'' if answered else ', no answer'}]"
        return show(self.tokenizer, tokens, inputs["src_types"][row], names, answers)


def _write(
    out: lmkit.FolderWriter, split: str, records: Records, tokenizer: lmkit.Tokenizer, unreadable: lmkit.Findings
) -> int:
    """Write one split's pretraining records, print how many have tables or passages, and return their total."""
    with contextlib.ExitStack() as stack:
        writer = RecordWriter(out, split, TextEncoder(tokenizer), stack)
        writer.add_all(records(), unreadable)
    kinds = writer.kinds
    lmkit.notice(
        f"{split}: {kinds.total():,} records; {kinds[True, True]:,} with both kinds of evidence, "
        f"{kinds[True, False]:,} with tables only, {kinds[False, True]:,} with sentences only"
    )
    writer.repairs.report(lmkit.warn, f"In {split}")
    return kinds.total()
