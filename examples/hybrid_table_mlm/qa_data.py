"""Preprocessing for `table_qa`: each question is stored with its table, its best passages and its answer's places."""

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
    """Input: --tables, optionally --passages, and questions as --questions or as --trainpref and --validpref"""

    questions: list[str] = lmkit.option(
        [], "files of questions, which are split into train and valid so that no table is in both", many=True
    )
    question: list[str] = lmkit.option(
        [], "for lmkit-predict: a question to ask about the input table; the flag may be repeated"
    )
    valid_share: float = lmkit.option(
        0.15, "the share of tables whose --questions go into the validation split", min=0, max=0.9
    )
    top_passages: int = lmkit.option(3, "how many of a table's linked passages BM25 selects for each question", min=0)


def preprocess_questions(
    cfg: TableQuestionsConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter
) -> None:
    """Read the tables, passages and questions that `cfg` names, and write the data folder of `table_qa`."""
    repairs = lmkit.Findings()
    tables, splits = _read(cfg, out, repairs)
    repairs.report(lmkit.warn, "In the input")
    for split, questions in splits.items():
        if not questions:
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
    cfg: TableQuestionsConfig, out: lmkit.FolderWriter, repairs: lmkit.Findings
) -> tuple[dict[str, LinkedTable], dict[str, list[Question]]]:
    """Return the tables by name, and the questions of each split."""
    files = lmkit.input_files(cfg, out.scratch)
    table_files, passages, unsplit = (
        lmkit.named_files(words, cfg, out.scratch) for words in (cfg.tables, cfg.passages, cfg.questions)
    )
    if cfg.question:
        if not out.for_predicting or table_files or unsplit:
            raise lmkit.UserError("--question goes with one table, as in: lmkit-predict table.csv --question TEXT")
        tables = read_tables(files["test"], passages, repairs, cfg)
        asked = [(text, table) for table in tables for text in cfg.question]
        return tables, {"test": [Question("--question", str(n), *pair) for n, pair in enumerate(asked)]}
    if not table_files or not (files or unsplit) or (unsplit and files.keys() & {"train", "valid"}):
        hint = "--question TEXT about the input table, or --tables FILE for the input's questions"
        raise lmkit.UserError(f"Give {hint if out.for_predicting else '--tables, and --questions or --trainpref'}.")
    tables = read_tables(table_files, passages, repairs, cfg)
    splits = {split: read_questions(group, tables, repairs, cfg) for split, group in files.items()}
    if unsplit:
        splits |= {"train": [], "valid": []} if cfg.valid_share else {"train": []}
        questions = read_questions(unsplit, tables, repairs, cfg)
        names = sorted({question.table for question in questions})
        held = {name for name in names if is_held_out(name, cfg.valid_share, cfg.seed)}
        # With few tables, a split may come out empty.
        if cfg.valid_share and len(names) > 1 and len(held) in (0, len(names)):
            held = {names[-1]}
        for question in questions:
            splits["valid" if question.table in held else "train"].append(question)
    for split, questions in splits.items():
        for question in questions:
            if not question.answer and not split.startswith("test"):
                raise lmkit.UserError(f"{question.where} has no answer-text. Give such questions as --testpref.")
    return tables, splits


class _Retriever:
    """Ranks a table's passages for a question, by BM25 on the passage, on its row and on its column's heading."""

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
        """Return the `count` best passages, each as the cell that links to it."""
        passages, rows, columns = (index.scores(question) for index in (self._passages, self._rows, self._header))

        def score(place: Node) -> float:
            return passages[self._links[str(place.link)]] + rows[place.row] + columns[place.column]

        chosen: dict[str | None, Node] = {}
        for place in sorted(self._places, key=score, reverse=True):
            chosen.setdefault(place.link, place)
        return list(chosen.values())[:count]


class _Writer:
    """Writes one split's questions with their tables and passages, and measures BM25's recall of answer passages."""

    def __init__(
        self, out: lmkit.FolderWriter, split: str, encoder: TextEncoder, top: int, stack: contextlib.ExitStack
    ) -> None:
        self._split, self._encoder, self._top = split, encoder, top
        self._evidence = EvidenceWriter(out, split, stack)
        self._questions = stack.enter_context(out.split(split))
        self._records = stack.enter_context(out.split(f"{split}.asked", np.uint8))
        self._texts = stack.enter_context(out.split(f"{split}.text", np.uint8))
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
            if gold and not reached and self._split == "train":  # training needs the answer's passage
                selected = [*selected[: self._top - 1], next(iter(gold.values()))[0][0]]
        number, encoded = self._stored_table(table)
        width = len(table.rows[0])
        in_cells = [(encoded.cell_starts[node.row * width + node.column], span) for node, span in gold.get(None, [])]
        places = [[number, *span] for span in encoded.spans([(at + start, at + end) for at, (start, end) in in_cells])]
        passages = []
        for row, column, link in selected:
            passage_number, passage = self._stored_passage(str(link), table.passages[str(link)])
            passages.append([passage_number, row, column, link])
            places += [[passage_number, *span] for span in passage.spans([span for _, span in gold.get(link, [])])]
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
            ending = ". Training gets the missed passages." if self._split == "train" else "."
            lmkit.notice(
                f"{self._split}: BM25's recall at {self._top} passages is {self._retrieved / self._in_passages:.1%} of "
                f"the {self._in_passages:,} answers that only a passage has; {self._reached / self._answered:.1%} of "
                f"all answers are within reach{ending}"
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
    """Return where the answer's text occurs, as lists of (cell, character span) by passage link, or None for cells.

    If the question names no nodes, all cells and passages are searched. Whole words are preferred to parts of words.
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
