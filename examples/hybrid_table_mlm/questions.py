"""Reading questions about tables from HybridQA's records, a CSV file, or a text file with one on each line."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import lmkit

from .linked_tables import LinkedTable


class Node(NamedTuple):
    """A place that can hold an answer: a cell, or with `link` the passage that the cell links to."""

    row: int  # the header is row 0
    column: int
    link: str | None


class Question(NamedTuple):
    """A question about a table. `where` is its file and line, and `nodes` are the known places of its answer."""

    where: str
    id: str
    text: str
    table: str
    answer: str | None = None
    nodes: Sequence[Node] = ()


def read_questions(
    files: Sequence[lmkit.TextFile], tables: Mapping[str, LinkedTable], repairs: lmkit.Findings, cfg: lmkit.TableConfig
) -> list[Question]:
    """Return the questions in the files. Raise a `UserError` if one names a table that is not in `tables`."""
    questions: list[Question] = []
    problems = lmkit.Findings(places=20)
    for where, record in (found for file in files for found in _records(file, cfg)):
        name = record.get("tableid", record.get("table"))
        name = next(iter(tables)) if name in (None, "") and len(tables) == 1 else str(name)
        if name not in tables:
            problems.add("questions whose table_id names no table", f"{where}: {name}")
            continue
        text = lmkit.checked_text(record.get("question"), f"{where}: the question").strip()
        answer = record.get("answertext", record.get("answer"))
        answer = None if answer in (None, "") else lmkit.checked_text(answer, f"{where}: the answer").strip()
        nodes = _nodes(record.get("answernode") or [], tables[name], where, repairs)
        questions.append(
            Question(where, str(record.get("questionid", record.get("id", len(questions)))), text, name, answer, nodes)
        )
    if problems:
        raise lmkit.UserError(f"Tables are missing:{problems}\nAdd them to --tables, or remove the questions.")
    return questions


def _records(file: lmkit.TextFile, cfg: lmkit.TableConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    if file.suffix == ".txt":
        yield from ((f"{file.name}, line {line}", {"question": text}) for line, text in file.lines() if text.strip())
        return
    table = lmkit.read_table(file, lambda columns: "question" in columns, cfg)
    if "question" not in table.columns:
        raise lmkit.UserError(f"{file.name} has no column `question`. To ask about it as a table, add --question TEXT.")
    yield from ((f"{file.name}, line {line}", record) for line, record in table.rows)


def _nodes(written: Any, table: LinkedTable, where: str, repairs: lmkit.Findings) -> list[Node]:
    """Parse HybridQA's `answer-node` list of cells and passages with the answer. Drop those outside the table."""
    try:
        nodes = [
            Node(int(row) + 1, int(column), str(link) if kind == "passage" else None)
            for _, (row, column), link, kind in written
        ]
    except (TypeError, ValueError, OverflowError):
        raise lmkit.UserError(
            f'{where}: an answer-node is [name, [row, column], link, "table" or "passage"].'
        ) from None
    inside = [node for node in nodes if 0 < node.row < len(table.rows) and 0 <= node.column < len(table.rows[0])]
    if len(inside) < len(nodes):
        repairs.add("answer nodes outside their table, left out", where, len(nodes) - len(inside))
    return inside
