"""Reading pairs of texts from the columns of tables: JSON Lines, CSV, TSV or Parquet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.binarize import report_split
from lmkit.data.readers.corpus import Corpus, corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import input_files
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import ID_COLUMNS, column_name, has_column
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import RowWriter
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import notice, unless_repeated
from lmkit.tasks.common.reading import example_id
from lmkit.tasks.translation.options import PairDataConfig, Side

COLUMNS = "columns.json"  # the asset that records the columns of the training data
IDS = "ids"  # the side array with the ids of the rows that lmkit-predict reads

_NESTED = "translation"  # in Hugging Face's data sets, this column holds an object with a key for each language
# The names of a source and a target column that are found without a flag. The first pair that a table has is used.
_USUAL_COLUMNS = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg"), ("source_text", "target_text")),
    *(("input", "output"), ("input", "target"), ("input_text", "target_text"), ("article", "highlights")),
    *(("article", "abstract"), ("article", "summary"), ("document", "summary"), ("dialogue", "summary")),
)


class Column(NamedTuple):
    """A table's column, by its normalized name, or one key of the JSON objects in that column."""

    name: str
    key: str | None = None

    def __str__(self) -> str:
        return self.name if self.key is None else f"{self.name}.{self.key}"

    def value(self, record: Record, where: str) -> Any:
        """Return the cell of a record, which is None for a JSON null. Raises a `UserError` if the record lacks it."""
        cells, key = (record, self.name) if self.key is None else (record.get(self.name), self.key)
        if not isinstance(cells, dict) or key not in cells:
            raise UserError(f"{where}: {self} is missing. Mend the record.")
        return cells[key]


class PairTable(NamedTuple):
    """A table, with the column of each side that it has."""

    table: TableFile
    columns: dict[Side, Column]
    id_column: str | None  # only lmkit-predict uses it


class PairTables:
    """The tables of one split. It has the methods of `ParallelFiles`."""

    def __init__(self, tables: list[PairTable], cfg: PairDataConfig) -> None:
        self.sides, self.tables, self._cfg = tuple(tables[0].columns), tables, cfg
        for other in tables:
            if tuple(other.columns) != self.sides:
                raise UserError(f"Only one of {tables[0].table.name} and {other.table.name} has targets. Add a comma.")

    def check(self) -> Findings:
        """Return the empty texts, and say how lists are read. Raises a `UserError` for a cell that is no text."""
        empty = Findings()
        for table, columns, _ in self.tables:
            with_text, with_lists = set(), set()
            for line, record in table.records():
                where = table.file.place(line)
                for side, column in columns.items():
                    if isinstance(column.value(record, where), list):
                        with_lists.add(side)
                    if self._texts(record, column, side, where)[0]:
                        with_text.add(side)
                    else:
                        empty.add(f"an empty {side}", where)
            for side, column in columns.items():
                if side not in with_text:
                    raise UserError(f"{table.name}: {column} is empty in every row. Check --{side}-column.")
                if side in with_lists:
                    notice(f"{table.name}: {column} has lists, {self._meaning_of_lists(side)}.")
        return empty

    def corpus(self, *sides: Side) -> Corpus:
        """Return the texts of these sides as one corpus, to build a vocabulary from. Sources have their prefix."""
        prefixes = {"source": self._cfg.source_prefix or "", "target": ""}
        return corpus_of(lambda: (prefixes[side] + texts[0] for side in sides for texts in self.references(side)))

    def ids(self) -> Iterator[str]:
        """Yield each row's id, or its number from 0 if it has none."""
        cells = (record.get(each.id_column or "") for each in self.tables for _, record in each.table.records())
        return (example_id(cell, number) for number, cell in enumerate(cells))

    def references(self, side: Side) -> Iterator[list[str]]:
        """Yield each row's texts on one side: the one that is encoded, and then any alternatives to it."""
        for table, columns, _ in self.tables:
            for line, record in table.records():
                yield self._texts(record, columns[side], side, table.file.place(line))

    def write(self, out: FolderWriter, name: str, side: Side, tokenizer: Tokenizer) -> np.ndarray:
        """Encode one side and store it as the array `name`. Returns how often each id occurs, [vocabulary]."""
        eos, counts = tokenizer.dictionary.special("eos"), np.zeros(len(tokenizer.dictionary), np.int64)
        with out.split(name, layout=self._cfg.dataset_impl) as writer:
            rows = RowWriter(writer)
            for text, *_ in self.references(side):
                ids = [*tokenizer.encode(as_one_line(text, tokenizer)), eos]
                rows.add(ids)
                np.add.at(counts, ids, 1)
            rows.flush()
        unk = tokenizer.dictionary.specials.get("unk", eos)
        report_split(out, name, 0 if unk == eos else int(counts[unk]), [each.table.name for each in self.tables])
        return counts

    def _texts(self, record: Record, column: Column, side: Side, where: str) -> list[str]:
        """Return the texts in a cell. There are several only if it is a list of references."""
        value = column.value(record, where)
        items = value if isinstance(value, list) else [value]
        texts = [checked_text(item, f"{where}: {column}").strip() for item in items if item is not None]
        texts = [text.replace("\r\n", "\n") for text in texts if text]
        return texts if texts and self._lists_references(side) else [" ".join(texts)]

    def _lists_references(self, side: Side) -> bool:
        return side == "target" and self._cfg.target_list == "references"

    def _meaning_of_lists(self, side: Side) -> str:
        if self._lists_references(side):
            return "which are read as references: the first is the target, and scores use all (see --target-list)"
        return "whose items are joined with spaces"


def is_table(file: TextFile, cfg: PairDataConfig) -> bool:
    """Return whether a file's suffix or the user's flags say that it is a table, and not plain lines."""
    has_flag = cfg.source_column or cfg.column_separator or cfg.quoting or cfg.no_header or cfg.header_line
    return bool(has_flag) or file.is_json or file.suffix in (".csv", ".tsv")


def may_hold_pairs(cfg: PairDataConfig, file: TextFile) -> bool:
    """Return whether a file is a table that has several columns or nested translations, and no column of plain text."""
    if cfg.json_key or not is_table(file, cfg) or (not file.is_json and has_column(file, "text")):
        return False
    with unless_repeated(True):
        try:
            columns = _open(file, _USUAL_COLUMNS, cfg).columns
        except UserError:
            return not file.is_json  # the reader of pairs then names the fault, where that of plain text would not
    return (len(columns) > 1 or _NESTED in columns) and "text" not in columns


def open_tables(cfg: PairDataConfig, out: FolderWriter) -> dict[str, PairTables]:
    """Return the tables that `--trainpref`, `--validpref` and `--testpref` name, by split."""
    earlier = json.loads(out.earlier_assets.get(COLUMNS, b"{}")) if out.for_predicting else {}
    return {
        split: PairTables([_open_pairs(file, cfg, earlier, split, out.for_predicting) for file in files], cfg)
        for split, files in input_files(cfg, out.scratch).items()
    }


def _open(file: TextFile, choices: Sequence[Sequence[str | None]], cfg: PairDataConfig) -> TableFile:
    sources = {column_name(source) for source, _ in choices if source}
    return TableFile(file, lambda cells: not sources.isdisjoint(cells), cfg)


def _open_pairs(
    file: TextFile, cfg: PairDataConfig, earlier: Mapping[str, str], split: str, reads_ids: bool
) -> PairTable:
    """Open a table and choose its columns. `earlier` are those of a model's training data. Tests need no target."""
    if not is_table(file, cfg):
        raise UserError(
            f"{file.name} is not a table by its name. For a table, add --source-column and --target-column. For "
            "parallel files, give --source-lang, --target-lang and the prefix that the files share."
        )
    choices: list[tuple[str | None, str | None]] = [(earlier.get("source"), earlier.get("target"))]
    choices += [(cfg.source_lang, cfg.target_lang), *_USUAL_COLUMNS]
    if cfg.no_header:
        choices.append(("1", "2"))
    choices = [(cfg.source_column or source, cfg.target_column or target) for source, target in choices]
    table = _open(file, choices, cfg)
    first = next(table.records())[1]
    found = [(_find(source, table, first), _find(target, table, first)) for source, target in choices]
    found = [(source, target) for source, target in found if source and source != target]
    if not found and cfg.only_source and not cfg.source_column and len(table.columns) == 1:
        found = [(Column(table.columns[0]), None)]
    source, target = max(found, key=lambda pair: pair[1] is not None, default=(None, None))
    if source is None:
        raise _no_column(table, first, "source", cfg.source_column)
    columns: dict[Side, Column] = {"source": source}
    if target and not cfg.only_source:
        columns["target"] = target
    elif not cfg.only_source and not split.startswith("test"):
        raise _no_column(table, first, "target", cfg.target_column)
    id_column = next((name for name in ID_COLUMNS if reads_ids and name in table.columns), None)
    used = {f"{side} ({each.key})" if each.key else side: [each.name] for side, each in columns.items()}
    table.report_columns({**used, "id": [id_column]})
    return PairTable(table, columns, id_column)


def _find(name: str | None, table: TableFile, first: Record) -> Column | None:
    """Return the column that a name such as "summary", "translation.de" or "de" means, given the `first` record."""
    if not name:
        return None
    if column_name(name) in table.columns:
        return Column(column_name(name))
    outer, _, key = name.partition(".") if "." in name else (_NESTED, "", name)
    cell = first.get(column_name(outer))
    return Column(column_name(outer), key) if isinstance(cell, dict) and key in cell else None


def _no_column(table: TableFile, first: Record, side: Side, given: str | None) -> UserError:
    if isinstance(nested := first.get(_NESTED), dict):
        return UserError(
            f"{table.name} has translations in {', '.join(nested)}. Choose two with --source-lang and --target-lang."
        )
    if given and column_name(given) in table.columns:
        return UserError(f"{table.name}: the column {given!r} would be both the source and the target. Name another.")
    problem = f"no column {given!r}." if given else f"no column that is plainly the {side}."
    return table.missing_column(problem, f"--{side}-column")
