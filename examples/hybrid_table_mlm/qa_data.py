"""Preprocessing for table_qa: each question gets its table, its best passages and the places of its answer."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import lmkit

from .bm25 import Bm25
from .evidence import Encoded, EvidenceWriter, TextEncoder, cell_table
from .linked_tables import LinkedTable, TablesConfig, read_tables, title_of
from .mining import is_held_out
from .questions import Node, Question, read_questions
from .ranks import table_ranks


@dataclasses.dataclass
class TableQuestionsConfig(TablesConfig):
    """Input: --tables, perhaps --passages, and questions as --questions or as --trainpref and --validpref"""

    questions: list[str] = lmkit.option([], "questions to split by table into train and valid", many=True)
    question: list[str] = lmkit.option([], "for lmkit-predict: ask this about the input table; may be repeated")
    valid_share: float = lmkit.option(0.15, "the share of tables that is held out", min=0, max=0.9)
    top_passages: int = lmkit.option(3, "the passages that BM25 selects for a question", min=0)


def preprocess_questions(
    cfg: TableQuestionsConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter
) -> None:
    mended = lmkit.Findings()
    tables, splits = _read(cfg, out, mended)
    mended.report(lmkit.warn, "In the input")
    for split in (split for split in splits if not splits[split]):
        raise lmkit.UserError(f"{split} has no questions. Give more, or change --valid-share.")

    def texts() -> Iterator[str]:
        yield from (question.text for question in splits["train"])
        for table in (tables[name] for name in dict.fromkeys(question.table for question in splits["train"])):
            yield from (*map(" ".join, table.texts), *table.passages.values())

    out.use_tokenizer(tokenizer := make_tokenizer(lmkit.corpus_of(texts) if "train" in splits else None))
    for split, questions in splits.items():
        with contextlib.ExitStack() as stack:
            writer = _Writer(out, split, TextEncoder(tokenizer), cfg.top_passages, stack)
            for question in questions:
                writer.add(question._replace(answer=None) if out.for_predicting else question, tables[question.table])
        writer.report(len({question.table for question in questions}))


def _read(
    cfg: TableQuestionsConfig, out: lmkit.FolderWriter, mended: lmkit.Findings
) -> tuple[dict[str, LinkedTable], dict[str, list[Question]]]:
    files = lmkit.input_files(cfg, out.scratch)
    table_files, passages, undivided = (
        lmkit.named_files(words, cfg, out.scratch) for words in (cfg.tables, cfg.passages, cfg.questions)
    )
    if cfg.question:
        if not out.for_predicting or table_files or undivided:
            raise lmkit.UserError("--question goes with one table, as in: lmkit-predict table.csv --question TEXT")
        tables = read_tables(files["test"], passages, mended, cfg)
        asked = [(text, table) for table in tables for text in cfg.question]
        return tables, {"test": [Question("--question", str(n), *pair) for n, pair in enumerate(asked)]}
    if not table_files or not (files or undivided) or (undivided and files.keys() & {"train", "valid"}):
        cure = "--question TEXT about the input table, or --tables FILE for the input's questions"
        raise lmkit.UserError(f"Give {cure if out.for_predicting else '--tables, and --questions or --trainpref'}.")
    tables = read_tables(table_files, passages, mended, cfg)
    splits = {split: read_questions(group, tables, mended, cfg) for split, group in files.items()}
    if undivided:
        splits |= {"train": [], "valid": []} if cfg.valid_share else {"train": []}
        questions = read_questions(undivided, tables, mended, cfg)
        names = sorted({question.table for question in questions})
        held = {name for name in names if is_held_out(name, cfg.valid_share, cfg.seed)}
        if cfg.valid_share and len(names) > 1 and len(held) in (0, len(names)):  # as chance may have it with few
            held = {names[-1]}
        for question in questions:
            splits["valid" if question.table in held else "train"].append(question)
    for question in (q for split in splits if not split.startswith("test") for q in splits[split] if not q.answer):
        raise lmkit.UserError(f"{question.where} has no answer-text. Give such questions as --testpref.")
    return tables, splits


class _Retriever:
    """A passage is found by its own words, and by those of the row that links to it."""

    def __init__(self, table: LinkedTable) -> None:
        self._places = [
            Node(row, column, link)
            for row, cells in enumerate(table.rows)
            for column, cell in enumerate(cells)
            for link in cell.links
            if link in table.passages
        ]
        self._links = {link: number for number, link in enumerate(table.passages)}
        self._passages = Bm25([f"{title_of(link)} {text}" for link, text in table.passages.items()])
        self._rows, self._header = Bm25(list(map(" ".join, table.texts))), Bm25(table.texts[0])

    def best(self, question: str, count: int) -> list[Node]:
        passages, rows, columns = (index.scores(question) for index in (self._passages, self._rows, self._header))

        def score(place: Node) -> float:
            return passages[self._links[str(place.link)]] + rows[place.row] + columns[place.column]

        chosen: dict[str | None, Node] = {}
        for place in sorted(self._places, key=score, reverse=True):
            chosen.setdefault(place.link, place)
        return list(chosen.values())[:count]


class _Writer:
    def __init__(
        self, out: lmkit.FolderWriter, split: str, encoder: TextEncoder, top: int, stack: contextlib.ExitStack
    ) -> None:
        self._split, self._encoder, self._top = split, encoder, top
        self._evidence = EvidenceWriter(out, split, stack)
        self._questions = stack.enter_context(out.split(split))
        self._records, self._texts = (
            stack.enter_context(out.split(f"{split}.{n}", np.uint8)) for n in ("asked", "text")
        )
        self._offsets = stack.enter_context(out.split(f"{split}.offsets", np.int32))
        self._stored: dict[tuple[str, str], tuple[int, Encoded]] = {}
        self._retrievers: dict[str, _Retriever] = {}
        self._answered = self._reached = self._in_passages = self._retrieved = 0
        self._absent = lmkit.Findings()

    def add(self, question: Question, table: LinkedTable) -> None:
        if table.name not in self._retrievers:
            self._retrievers[table.name] = _Retriever(table)
        selected = self._retrievers[table.name].best(question.text, self._top)
        gold = _answer_places(question, table)
        if question.answer:
            reached = not gold.keys().isdisjoint({None, *(node.link for node in selected)})
            self._count(question, bool(gold), None in gold, reached)
            if gold and not reached and self._split == "train":  # there is no learning from an answer that is not shown
                selected = [*selected[: self._top - 1], next(iter(gold.values()))[0][0]]
        number, encoded = self._stored_table(table)
        width = len(table.rows[0])
        in_cells = [(encoded.cell_starts[node.row * width + node.column], span) for node, span in gold.get(None, [])]
        places = [[number, *span] for span in encoded.spans([(at + start, at + end) for at, (start, end) in in_cells])]
        passages = []
        for row, column, link in selected:
            its_number, passage = self._stored_passage(str(link), table.passages[str(link)])
            passages.append([its_number, row, column, link])
            places += [[its_number, *span] for span in passage.spans([span for _, span in gold.get(link, [])])]
        cells = question.nodes or [node for found in gold.values() for node, _ in found]
        record = {"id": question.id, "question": question.text, "table_id": table.name, "answer": question.answer}
        record |= {"table": number, "passages": passages, "cells": [node[:2] for node in cells]}  # type: ignore[dict-item]
        self._questions.add(self._encoder.passage(question.text).ids)
        self._records.add(json.dumps(record | {"places": [place for place in places if place[1] < place[2]]}))

    def _count(self, question: Question, found: bool, in_cell: bool, reached: bool) -> None:
        self._answered += 1
        self._reached += reached
        self._in_passages += found and not in_cell
        self._retrieved += reached and not in_cell
        if not found:
            self._absent.add("answers that are in no cell or passage, and so cannot be extracted", question.where)

    def report(self, tables: int) -> None:
        lmkit.notice(f"{self._split}: {self._questions.count:,} questions on {tables:,} tables")
        if self._in_passages:
            lmkit.notice(
                f"{self._split}: BM25's recall at {self._top} passages is {self._retrieved / self._in_passages:.1%} of "
                f"the {self._in_passages:,} answers that only a passage has; {self._reached / self._answered:.1%} of "
                f"all answers are within reach{'. Training gets the missed passages' * (self._split == 'train')}."
            )
        self._absent.report(lmkit.warn, f"In {self._split}")

    def _stored_table(self, table: LinkedTable) -> tuple[int, Encoded]:
        if ("table", table.name) not in self._stored:
            texts = table.texts
            encoded, index = self._encoder.table(texts), np.indices((len(texts), len(texts[0]))).transpose(1, 2, 0)
            self._store(("table", table.name), encoded, cell_table(encoded, index, *map(np.array, table_ranks(texts))))
        return self._stored["table", table.name]

    def _stored_passage(self, link: str, text: str) -> tuple[int, Encoded]:
        if ("passage", link) not in self._stored:
            self._store(("passage", link), self._encoder.passage(text), None)
        return self._stored["passage", link]

    def _store(self, key: tuple[str, str], encoded: Encoded, cells: np.ndarray | None) -> None:
        self._stored[key] = self._evidence.add(encoded.ids, cells), encoded
        self._texts.add(encoded.text)
        self._offsets.add(encoded.offsets)


def _answer_places(question: Question, table: LinkedTable) -> Mapping[str | None, list[tuple[Node, tuple[int, int]]]]:
    """By link, or None for the table: the nodes that hold the answer, with its characters in each.

    Without traced nodes, every cell and passage is searched. Whole words win over parts of words.
    """
    if not question.answer:
        return {}
    nodes: Sequence[Node] = question.nodes or [
        Node(row, column, link)
        for row, cells in enumerate(table.rows[1:], 1)
        for column, cell in enumerate(cells)
        for link in (None, *cell.links)
    ]
    words = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", question.answer)))
    found: dict[str | None, list[tuple[Node, tuple[int, int]]]] = {}
    for pattern in (rf"(?<!\w){words}(?!\w)", words):
        for node in nodes:
            text = table.passages.get(node.link, "") if node.link else table.rows[node.row][node.column].text
            if match := re.search(pattern, text, re.IGNORECASE):
                found.setdefault(node.link, []).append((node, match.span()))
        if found:
            break
    return found
