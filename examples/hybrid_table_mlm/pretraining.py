"""The pretraining task."""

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
from .sampling import Budget, HybridExamples
from .shards import read_records

QUESTION = "[QUESTION]"
_SPECIAL_TOKENS = 4

Records = Callable[[], Iterable[tuple[str, Any]]]


@dataclass
class RecordsConfig(TablesConfig):
    """Input: --tables with --passages, or the authors' records as --trainpref (tar shards or JSON Lines)"""

    bad_records: Literal["error", "skip"] = lmkit.option("error", "on unreadable records and damaged shards")


@dataclass
class HybridConfig(lmkit.MaskingConfig, lmkit.TaskConfig):
    tokens_per_sample: int = lmkit.option(512, "the most tokens of a sample; its parts shrink to fit", min=32)
    max_query_length: int = lmkit.option(100, "the most tokens of the query", min=4)
    max_evidence_length: int = lmkit.option(200, "of each of two evidences; one alone has twice that", min=10)
    max_cell_length: int = lmkit.option(20, "of a cell", min=1)
    max_columns: int = lmkit.option(5, "of a table", min=3, max=128)
    all_targets: bool = lmkit.option(False, "every mention of an answer is a target, not only the first")
    row_column_loss: Literal["mean", "max", "none"] = lmkit.option(
        "mean", "also choose the answer's row and column, each scored by the mean or the maximum over its cells"
    )

    @property
    def budget(self) -> Budget:
        share = min(
            (self.tokens_per_sample - _SPECIAL_TOKENS) / (self.max_query_length + 2 * self.max_evidence_length), 1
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
    cfg: HybridConfig
    preprocess_config = RecordsConfig
    fine_tuning_rate = 0.5  # this is more pretraining, and its heads are new

    def __init__(self, cfg: HybridConfig, tokenizer: lmkit.Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.dictionary.add_special("question", QUESTION)

    @classmethod
    def preprocess(cls, cfg: RecordsConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter) -> None:
        unreadable, files = lmkit.Findings(places=20), lmkit.input_files(cfg, out.scratch)
        if bool(files) == bool(cfg.tables) or bool(cfg.tables) != bool(cfg.passages):
            raise lmkit.UserError("Give either --tables with --passages, or the authors' records as --trainpref.")
        splits: dict[str, Records] = {name: functools.partial(read_records, files[name], unreadable) for name in files}
        texts = lmkit.corpus_of(lambda: texts_of(read_records(files["train"], lmkit.Findings())))
        miner = None
        if cfg.tables:
            mended = lmkit.Findings()
            table_files, passage_files = (lmkit.named_files(f, cfg, out.scratch) for f in (cfg.tables, cfg.passages))
            tables = read_tables(table_files, passage_files, mended, cfg)
            mended.report(lmkit.warn, "In the tables")
            passages = {link: text for table in tables.values() for link, text in table.passages.items()}
            lmkit.notice(f"Mining {len(tables):,} tables and {len(passages):,} passages.")
            miner = Miner(tables, cfg.valid_share, cfg.seed)
            splits = {
                name: functools.partial(miner.records, name) for name in ("train", "valid")[: 1 + bool(cfg.valid_share)]
            }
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
        inputs = batch["net_input"]
        tokens, target = inputs["src_tokens"][row, : inputs["src_lengths"][row]], batch["target"][row]
        names = {
            int(
                place
            ): f"[{self.tokenizer.decode([tokens[place]]).strip()}→{self.tokenizer.decode([target[place]]).strip()}]"
            for place in np.flatnonzero(target != lmkit.IGNORE)
        }
        names |= dict.fromkeys(np.flatnonzero(tokens == self.dictionary.special("question")).tolist(), QUESTION)
        answers = [(f"{number}:", first, last) for number, first, last, _ in batch["answers"][row].tolist() if first]
        for number, (place, _) in enumerate(batch["questions"][row].tolist(), 1):
            answered = any(label == f"{number}:" for label, *_ in answers)
            names[place] = f"[QUESTION {number}{'' if answered else ', no answer'}]"
        return show(self.tokenizer, tokens, inputs["src_types"][row], names, answers)


def _write(
    out: lmkit.FolderWriter, split: str, records: Records, tokenizer: lmkit.Tokenizer, unreadable: lmkit.Findings
) -> int:
    with contextlib.ExitStack() as stack:
        writer = RecordWriter(out, split, TextEncoder(tokenizer), stack)
        writer.add_all(records(), unreadable)
    kinds = writer.kinds
    lmkit.notice(
        f"{split}: {kinds.total():,} records; {kinds[True, True]:,} with both kinds of evidence, "
        f"{kinds[True, False]:,} with tables only, {kinds[False, True]:,} with sentences only"
    )
    writer.mended.report(lmkit.warn, f"In {split}")
    return kinds.total()
