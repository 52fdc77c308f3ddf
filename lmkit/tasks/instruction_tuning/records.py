"""Reading conversations from tables, which have a list of messages or a prompt and its answer in each record."""

import ast
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lmkit.config import option
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import ID_COLUMNS, TableConfig, column_name
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.tasks.common.reading import example_id
from lmkit.tasks.instruction_tuning.messages import Message, checked_messages

# The normalized names of the columns that are found without a flag. The first that a table has is used.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "systemprompt"),
    "prompt": ("instruction", "prompt", "question", "query", "input"),
    "context": ("input", "context"),
    "answer": ("completion", "output", "response", "answer"),
    "id": ID_COLUMNS,
}
_SINGLE_TURN = ("prompt", "context", "answer")


@dataclasses.dataclass
class ChatDataConfig(TableConfig, FilesConfig):
    """Input and output: conversations in JSON, JSON Lines, Parquet or CSV. Columns with common names need no flag."""

    chat_template: str | None = option(
        None, "a file with a Jinja chat template (default: the tokenizer's own, or a plain one if it has none)"
    )
    messages_column: str | None = option(
        None, "the column that holds a list of messages (default: messages, conversations or conversation)"
    )
    system_column: str | None = option(
        None, "the column that holds a system message (default: system or system_prompt)"
    )
    prompt_column: str | None = option(
        None, "the column that holds the user's message (default: instruction, prompt, question, query or input)"
    )
    context_column: str | None = option(
        None, "the column whose text follows the user's message after a blank line (default: input or context)"
    )
    answer_column: str | None = option(
        None, "the column that holds the answer (default: completion, output, response or answer)"
    )
    id_column: str | None = option(
        None,
        "the column that holds each record's id, which predictions repeat (default: id, idx or index, or else the "
        "record's number)",
    )
    skip_bad_records: bool = option(
        False, "leave out and count the records that are malformed or that the chat template refuses"
    )


class Example(NamedTuple):
    """The conversation of one record. `where` is its location, for messages."""

    where: str
    id: str
    messages: list[Message]


class ConversationFiles:
    """The conversations of a split's files. Each iteration reads them again."""

    def __init__(self, files: Sequence[TextFile], cfg: ChatDataConfig, needs_answers: bool) -> None:
        self._skips = cfg.skip_bad_records
        self._tables = [_open(file, cfg, needs_answers) for file in files]
        self._unused, self._bad = Findings(), Findings()

    def __iter__(self) -> Iterator[Example]:
        self._unused, self._bad, number = Findings(), Findings(), 0
        for table, columns in self._tables:
            for line, record in table.records():
                number += 1
                where = f"{table.file.place(line)} (record {number})"
                cells = {role: record.get(column) for role, column in columns.items()}
                try:
                    messages = _messages(cells, where, self._unused)
                except UserError as error:
                    self.refuse(str(error))
                    continue
                yield Example(where, example_id(cells.get("id"), number - 1), messages)

    def refuse(self, problem: str) -> None:
        """Raise a `UserError` for a bad record, or count the record under `--skip-bad-records`."""
        if not self._skips:
            raise UserError(f"{problem} To leave out such records, add --skip-bad-records.")
        self._bad.add("bad records, left out", problem)

    def report(self, title: str) -> None:
        """Print what the last pass has left out."""
        self._unused.report(notice, title)
        self._bad.report(warn, title)


def _open(file: TextFile, cfg: ChatDataConfig, needs_answers: bool) -> tuple[TableFile, dict[str, str]]:
    """Open a table, and return it with the column for each role that it has one for."""
    given = {role: name for role in _COLUMNS if (name := getattr(cfg, f"{role}_column"))}
    is_single_turn = any(role in given for role in _SINGLE_TURN)
    if is_single_turn and "messages" in given:
        raise UserError("--messages-column excludes --prompt-column, --context-column and --answer-column.")
    known = {*_COLUMNS["messages"], *_COLUMNS["prompt"], *map(column_name, given.values())}
    table = TableFile(file, lambda cells: not known.isdisjoint(cells), cfg)
    columns = {role: table.column(name, f"--{role}-column") for role, name in given.items()}
    for role, names in _COLUMNS.items():
        if (role == "messages" and is_single_turn) or (role in _SINGLE_TURN and "messages" in columns):
            continue
        free = [name for name in names if name in table.columns and name not in columns.values()]
        if free and role not in columns:
            columns[role] = free[0]
    if "messages" not in columns:
        if "prompt" not in columns:
            raise table.missing_column("no column of messages or of prompts.", "--messages-column or --prompt-column")
        if needs_answers and "answer" not in columns:
            raise table.missing_column("no column that is plainly the answer.", "--answer-column")
    table.report_columns({role: [columns.get(role)] for role in _COLUMNS})
    return table, columns


def _messages(cells: Record, where: str, findings: Findings) -> list[Message]:
    """Return a record's conversation. `cells` has its values by the role of their column."""
    messages = _optional_message("system", cells.get("system"), f"{where}: the system message")
    if "messages" in cells:
        listed = checked_messages(_parsed(cells["messages"]), where, findings)
        return listed if listed[:1] == messages else messages + listed

    context = _optional_message("user", cells.get("context"), f"{where}: the context")
    if isinstance(cells["prompt"], list):
        messages += checked_messages(cells["prompt"], f"{where}: the prompt", findings) + context
    else:
        prompt = checked_text(cells["prompt"], f"{where}: the prompt")
        parts = [part for part in (prompt, *(message["content"] for message in context)) if part.strip()]
        if not parts:
            raise UserError(f"{where}: the prompt is empty. Mend the record.")
        messages.append({"role": "user", "content": "\n\n".join(parts)})
    if isinstance(cells.get("answer"), list):
        return messages + checked_messages(cells["answer"], f"{where}: the answer", findings)
    return messages + _optional_message("assistant", cells.get("answer"), f"{where}: the answer")


def _optional_message(role: str, value: Any, where: str) -> list[Message]:
    """Return a list with the message of a cell, or an empty list if the cell is blank or missing."""
    is_missing = value is None or value != value  # pandas writes NaN for a missing text
    if is_missing or not (text := checked_text(value, where)).strip():
        return []
    return [{"role": role, "content": text}]


def _parsed(cell: Any) -> Any:
    """Return the list that a CSV cell spells in JSON, or in Python as pandas writes it. Other values are unchanged."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return cell
