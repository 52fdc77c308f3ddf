"""Reading a tagger's sentences: CoNLL columns, CoNLL-U, tables, JSON Lines, Parquet and raw text."""

import abc
import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.json_records import report_invalid_bytes
from lmkit.data.readers.table import TableFile
from lmkit.data.readers.table_format import ID_COLUMNS, TableConfig, column_name, header_candidates, header_readings
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError, import_extra
from lmkit.messages import excerpt, notice
from lmkit.tasks.token_classification.options import TaggedDataConfig

# The normalized names of the columns that are found without a flag. The first that a file has is used.
_TEXTS = ("text", "sentence")
_WORDS = ("tokens", "words", "token", "word", "form", *_TEXTS)
_SENTENCE_IDS = ("sentenceid", "sentence#", "sentid", "sentenceidx", "sentenceno", "sentencenumber", "sent", "sentence")
_TAGS = ("nertags", "tags", "labels", "ner", "nertag", "tag", "label", "upos", "postags", "pos")
_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COLUMN_SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_DOCUMENT_START = "-DOCSTART-"
_ENTITY_TAG = re.compile("O|[BIESLUM]-.+")
_CHUNK_TAGS = ("B-NP", "I-NP")  # CoNLL-2003 has a column of chunks before that of the entities
_SPREADSHEET_CELL = re.compile(r'"(?=.*[",;].*")(?:[^"]|"")+"')  # a cell in quotes that a spreadsheet needs them for
_MANY_ROWS = 20  # this many texts do not have the same number of words by chance
_SAMPLE = 500  # the layout of a file is detected from this many first lines
_SHORT_WORD = 12  # most words have at most this many characters, and most lines of Chinese text have more


class Sentence(NamedTuple):
    """One sentence as a file gives it."""

    line: int  # the number of its first line
    id: str | None
    words: list[str] | str  # a string is raw text, which has yet to be split into words
    tags: list[str | None] | None  # None for a word without a tag, or in place of the list if no word has one


class SentenceFile(abc.ABC):
    """A file of sentences. Opening it detects its layout and prints the result. Each iteration reads it again.

    Attributes:
        file: The file.
        tag_names: The names that tags may have, which also give the meaning of numbers. Empty if any name will do.
        left_out: The lines that the last iteration did not take as words.
    """

    def __init__(self, file: TextFile, cfg: TaggedDataConfig) -> None:
        self.file, self.tag_names, self.left_out = file, cfg.tag_names(), Findings()

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Sentence]: ...

    def report(self) -> None:
        """Print what the last iteration has left out."""
        self.left_out.report(notice, f"{self.file.name}: lines that hold no word")
        report_invalid_bytes(self.file)

    def _tag(self, value: Any, line: int) -> str | None:
        """Return the name of a tag as the file has it on this line, or None if it stands for no tag."""
        if value is None or value in ("", -1, -100):  # Hugging Face's data sets write these numbers for no label
            return None
        where = self.file.place(line)
        if isinstance(value, str):
            tag = checked_text(value, f"{where}: a tag").strip()
            if not self.tag_names or tag in self.tag_names:
                return tag or None
            value = int(tag) if re.fullmatch(r"[0-9]{1,9}", tag) else tag
        elif type(value) is not int:
            raise UserError(f"{where}: {excerpt(json.dumps(value))} is no tag. Write a name or a whole number.")
        if not self.tag_names:
            raise UserError(
                f"{where}: the tags are numbers. Name them in order, as in --labels O,B-PER,I-PER, so that entities "
                "can be scored. If they have no names, give the numbers: --labels 0,1,2."
            )
        if value not in range(len(self.tag_names)):
            raise UserError(
                f"{where}: the tag {excerpt(str(value))} is not among the {len(self.tag_names)} that are named "
                f"({excerpt(', '.join(self.tag_names), 200)}). List all tags with --labels."
            )
        return self.tag_names[value]


def open_sentences(file: TextFile, cfg: TaggedDataConfig, model_tags: Collection[str] | None) -> SentenceFile:
    """Open a file in the format that it has, or that `--input-format` names.

    `model_tags` are the tags of the model that will predict for the file, whose own tags are then not read. With None,
    the file is data for training or scoring, and is never taken for raw text.
    """
    lines = (line.lstrip("\ufeff") for _, line in file.lines())
    sample = list(itertools.islice(itertools.dropwhile(lambda line: not line.strip(), lines), _SAMPLE))
    if not sample:
        raise UserError(f"{file.name} is empty. Give a file with sentences.")
    wants_tags, chosen = model_tags is None, cfg.input_format
    if file.is_parquet or (not chosen and (file.is_json or sample[0].lstrip().startswith(('{"', "[{")))):
        return _Records(file, cfg, wants_tags)
    rows = [line for line in sample if line.strip() and not line.startswith(("#", _DOCUMENT_START))]
    if not chosen:
        header = {column_name(cell.strip('"')) for cell in sample[0].split("\t")}
        names_words = len(header) > 1 and not header.isdisjoint(_WORDS)
        if file.suffix == ".csv" or cfg.describes_table() or _has_sentence_ids(file):
            chosen = "table"
        elif file.suffix == ".conllu" or (rows and re.fullmatch(r"1(-\d+)?(\t[^\t]+){9}", rows[0])):
            chosen = "conllu"
        elif model_tags is None or file.suffix in _COLUMN_SUFFIXES or _looks_like_columns(rows, sample, model_tags):
            chosen = "conll"
        elif cfg.word_column:
            chosen = "conll" if cfg.word_column.isdigit() else "table"
        else:
            chosen = "table" if names_words else "text"
    if chosen == "table":
        return _Table(file, cfg, wants_tags)
    if cfg.describes_table() or (cfg.quoting and chosen != "conll"):
        raise UserError(
            f"{file.name} is read with --input-format {chosen}. Drop the flags for tables, such as --sentence-column "
            "and --quoting, or give --input-format table."
        )
    if chosen == "text":
        return _RawText(file, cfg)
    return _Conllu(file, cfg, wants_tags) if chosen == "conllu" else _Columns(file, cfg, wants_tags, rows or sample)


def _has_sentence_ids(file: TextFile) -> bool:
    """Return whether one of the first lines is a header that names a column of words and one of sentence ids."""
    readings = (each for _, line in header_candidates(file) for each in header_readings(line, file, TableConfig()))
    return any({*cells} & {*_SENTENCE_IDS} and {*cells} & ({*_WORDS} - {*_TEXTS}) for _, cells in readings)


def _holds_tags(column: Collection[str], known: Collection[str]) -> bool:
    """Return whether most of a column's cells are tags of entities, or are among the `known` tags."""
    return 2 * sum(cell in known or bool(_ENTITY_TAG.fullmatch(cell)) for cell in column) > len(column)


def _looks_like_columns(rows: list[str], sample: list[str], model_tags: Collection[str]) -> bool:
    """Return whether a file has a word on each line, and not a text. `rows` are its `sample` without blank lines."""
    if not rows:
        return False
    cells = [row.split() for row in rows]
    width, count = collections.Counter(map(len, cells)).most_common(1)[0]
    if count < 0.9 * len(rows):
        return False
    columns = zip(*(row for row in cells if len(row) == width), strict=True)
    if width > 1 and any(_holds_tags(column, model_tags if number else ()) for number, column in enumerate(columns)):
        return True
    has_sentences = any(not line.strip() for line in sample)
    has_words = 2 * sum(len(row[0]) <= _SHORT_WORD for row in cells) > len(cells)
    is_regular = width == 1 or len(rows) >= _MANY_ROWS or all("\t" in row for row in rows)
    return has_sentences and has_words and is_regular


class _RawText(SentenceFile):
    """One untagged text on each line."""

    def __init__(self, file: TextFile, cfg: TaggedDataConfig) -> None:
        super().__init__(file, cfg)
        if cfg.word_column or cfg.tag_column:
            raise UserError(f"{file.name} is read as text, which has no columns. See --input-format.")
        notice(f"{file.name}: read with --input-format text, one text on each line.")

    def __iter__(self) -> Iterator[Sentence]:
        return (Sentence(number, None, line, None) for number, line in self.file.lines())


def _blocks(file: TextFile) -> Iterator[list[tuple[int, str]]]:
    """Yield the numbered lines between each two blank lines. A line with only spaces and tabs is blank."""
    lines = ((number, line.lstrip("\ufeff").rstrip(" \t")) for number, line in file.lines())
    return (list(block) for has_text, block in itertools.groupby(lines, lambda pair: bool(pair[1])) if has_text)


def _column_index(given: str, names: Collection[str], width: int, flag: str, file: TextFile) -> int:
    """Return the index, from 0, of the column that a flag gives by its number or by one of the `names`."""
    if column_name(given) in names:
        return list(names).index(column_name(given))
    if given in map(str, range(1, width + 1)):
        return int(given) - 1
    by_name = f", or one of {', '.join(names)}" if names else ""
    raise UserError(f"{file.name} has no column {given!r}. Give {flag} a number from 1 to {width}{by_name}.")


def _usual_columns(columns: list[tuple[str, ...]], wants_tags: bool) -> tuple[int, int]:
    """Return the indices of the word's column and the tag's, for a file without a header.

    The tags are in the last column that holds entity tags, or else in the very last. The words are in the first other
    column that does not number them.
    """
    tag = max((index for index, column in enumerate(columns) if _holds_tags(column, ())), default=len(columns) - 1)
    if tag == 0:
        return min(1, len(columns) - 1), tag
    is_numbered = columns[0][0] in ("0", "1") and all(map(str.isdigit, columns[0]))
    return 1 if is_numbered and (tag > 1 or not wants_tags) else 0, tag


def _refuse_ids_as_words(file: TextFile, columns: list[tuple[str, ...]], word: int, wants_tags: bool) -> None:
    """Raise a `UserError` if the column that was taken for the words seems to hold ids or offsets."""
    cells = columns[word]
    has_others = len(columns) > 2 or (len(columns) == 2 and not wants_tags and not _holds_tags(columns[1 - word], ()))
    with_digits = sum(bool(re.search(r"\d", cell)) for cell in cells)
    repeated = sum(cell == before for before, cell in itertools.pairwise(cells))
    if has_others and len(cells) > 1 and (with_digits > 0.9 * len(cells) or repeated > 0.5 * len(cells)):
        starts = (f"\n  --word-column {n} gives {excerpt(' '.join(each[:5]))}" for n, each in enumerate(columns, 1))
        raise UserError(
            f"{file.name}: column {word + 1} seems to hold ids, not words. Add the flag that is right:{''.join(starts)}"
        )


def _refuse_several_tag_columns(file: TextFile, columns: list[tuple[str, ...]]) -> None:
    """Raise a `UserError` if more than one column marks entities, as in GermEval, whose last has the nested ones."""
    tagged = {n: each for n, each in enumerate(columns, 1) if _holds_tags(each, ()) and not {*each} & {*_CHUNK_TAGS}}
    if len(tagged) > 1:
        choices = (
            f"\n  --tag-column {n} marks {sum(tag != 'O' for tag in each):,} of the first {len(each):,} words"
            for n, each in tagged.items()
        )
        raise UserError(f"{file.name} has several columns of tags. Add the flag that is right:{''.join(choices)}")


def _has_spreadsheet_quotes(file: TextFile) -> bool:
    """Return whether a file with tabs has quotation marks, and has them only as a spreadsheet writes them."""
    cells = (cell for _, line in file.lines() if '"' in line for cell in line.split("\t") if '"' in cell)
    first = next(cells, None)
    return first is not None and all(map(_SPREADSHEET_CELL.fullmatch, itertools.chain([first], cells)))


class _Columns(SentenceFile):
    """CoNLL columns: a word on each line, with tabs or spaces between the columns. `rows` are the first such lines."""

    def __init__(self, file: TextFile, cfg: TaggedDataConfig, wants_tags: bool, rows: list[str]) -> None:
        super().__init__(file, cfg)
        self._has_tabs = 2 * sum("\t" in row.strip() for row in rows) > len(rows)
        self._is_quoted = all(row.startswith('"') and row.rstrip().endswith('"') for row in rows)  # as R saves tables
        self._quoting = cfg.quoting
        if not cfg.quoting and self._is_quoted:
            self._quoting = "backslash"
        elif not cfg.quoting and self._has_tabs and _has_spreadsheet_quotes(file):
            self._quoting = "double"
        cells = [self._cells(row.rstrip(" \t")) for row in rows]
        self._width = width = collections.Counter(map(len, cells)).most_common(1)[0][0]
        names = [column_name(cell) for cell in cells[0]]
        has_header = len(names) == width and bool({*names} & {*_WORDS}) and bool({*names} & {*_TAGS})
        self._header = cells.pop(0) if has_header else None
        columns = list(zip(*(row for row in cells if len(row) == width), strict=True))
        if has_header:
            word, tag = (next(names.index(name) for name in usual if name in names) for usual in (_WORDS, _TAGS))
        else:
            names, (word, tag) = [], _usual_columns(columns, wants_tags)
            if not cfg.word_column:
                _refuse_ids_as_words(file, columns, word, wants_tags)
            if wants_tags and not cfg.tag_column:
                _refuse_several_tag_columns(file, columns)
        if cfg.word_column:
            word = _column_index(cfg.word_column, names, width, "--word-column", file)
        if cfg.tag_column:
            tag = _column_index(cfg.tag_column, names, width, "--tag-column", file)
        self._word_index, self._tag_index = word, tag if wants_tags and tag != word else None
        used = f"--word-column {word + 1}" + ("" if self._tag_index is None else f" --tag-column {tag + 1}")
        if self._quoting:
            used += f" --quoting {self._quoting}"
        notice(f"{file.name}: read with --input-format conll {used}.")
        for index, column in enumerate(columns):
            if wants_tags and index not in (word, tag) and _holds_tags(column, ()):
                notice(f"{file.name}: column {index + 1} also holds tags, and is not used. See --tag-column.")

    def _cells(self, line: str) -> list[str]:
        if self._has_tabs:
            cells = [cell.strip(" ") for cell in line.split("\t")]
        else:
            cells = re.split("[ \t]+", line.lstrip(" \t"))
        if self._quoting in (None, "none"):
            return cells
        escaped = '""' if self._quoting == "double" else r'["\\]"'  # R writes either
        return [re.sub(escaped, '"', cell[1:-1]) if re.fullmatch('".*"', cell) else cell for cell in cells]

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        """Return whether a line before a sentence is a comment. A hashtag and a lone # with its tag are words."""
        if line.startswith("# ") and "=" in line:
            return True
        return line.startswith(("# ", "#\t")) and len(cells) != self._width

    def __iter__(self) -> Iterator[Sentence]:
        self.left_out = Findings(places=1)
        for block in _blocks(self.file):
            rows: list[tuple[int, list[str]]] = []
            for number, line in block:
                cells = self._cells(line)
                if line.lstrip('"').startswith(_DOCUMENT_START):
                    self.left_out.add(_DOCUMENT_START, f"line {number}")
                elif not rows and cells == self._header:
                    self.left_out.add("the header", f"line {number}")
                elif self._is_quoted and not any(cells):
                    raise UserError(
                        f"{self.file.place(number)} has only empty quotes. End a sentence with a blank line."
                    )
                elif not rows and self._is_comment(line, cells):
                    self.left_out.add("a comment", f"line {number}")
                elif len(cells) == self._width:
                    rows.append((number, cells))
                else:
                    raise UserError(
                        f"{self.file.place(number)} has {len(cells)} columns, and most lines have {self._width}: "
                        f"{excerpt(line)}. Mend it. If each line is an untagged text, add --input-format text."
                    )
            if rows:
                column = self._tag_index
                tags = None if column is None else [self._tag(cells[column], number) for number, cells in rows]
                yield Sentence(rows[0][0], None, [cells[self._word_index] for _, cells in rows], tags)


class _Conllu(SentenceFile):
    """CoNLL-U. Its words are the syntactic ones, so the lines of multiword tokens and empty nodes are left out."""

    def __init__(self, file: TextFile, cfg: TaggedDataConfig, wants_tags: bool) -> None:
        super().__init__(file, cfg)
        self._wants_tags = wants_tags
        self._word_index = _column_index(cfg.word_column or "form", _CONLLU_COLUMNS, 10, "--word-column", file)
        self._tag_index = _column_index(cfg.tag_column or "upos", _CONLLU_COLUMNS, 10, "--tag-column", file)
        word, tag = _CONLLU_COLUMNS[self._word_index], _CONLLU_COLUMNS[self._tag_index]
        self._no_tag = None if tag in ("feats", "misc") else "_"  # most words rightly have no features
        used = f"--word-column {word}" + (f" --tag-column {tag}" if wants_tags else "")
        notice(f"{file.name}: read with --input-format conllu {used}.")

    def __iter__(self) -> Iterator[Sentence]:
        self.left_out = Findings(places=1)
        for block in _blocks(self.file):
            name, rows = None, []
            for number, line in block:
                cells = line.split("\t")
                if line.startswith("#"):
                    if match := re.match(r"#\s*sent_id\s*=\s*(.+)", line):
                        name = match[1]
                elif len(cells) != len(_CONLLU_COLUMNS) or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
                    raise UserError(
                        f"{self.file.place(number)} is not CoNLL-U, which has ten columns with tabs between them, the "
                        f"first a number: {excerpt(line)}. Mend it, or see --input-format."
                    )
                elif cells[0].isdigit():
                    rows.append((number, cells))
                else:
                    self.left_out.add("a multiword token" if "-" in cells[0] else "an empty node", f"line {number}")
            if rows:
                tags = [self._tag_in(cells, number) for number, cells in rows] if self._wants_tags else None
                yield Sentence(rows[0][0], name, [cells[self._word_index] for _, cells in rows], tags)

    def _tag_in(self, cells: list[str], line: int) -> str | None:
        value = cells[self._tag_index]
        return None if value == self._no_tag else self._tag(value, line)


class _Records(SentenceFile):
    """JSON Lines, JSON or Parquet. A record has a list of words and a list of tags, or a raw text."""

    def __init__(self, file: TextFile, cfg: TaggedDataConfig, wants_tags: bool) -> None:
        super().__init__(file, cfg)
        wanted = [column_name(cfg.word_column)] if cfg.word_column else _WORDS
        self._table = table = TableFile(file, lambda cells: any(name in cells for name in wanted), cfg)
        words = self._column(cfg.word_column, _WORDS, "--word-column")
        if words is None:
            raise table.missing_column("no column of words.", "--word-column")
        self._words, self._id = words, self._column(None, ID_COLUMNS, "")
        self._tags = self._column(cfg.tag_column, _TAGS, "--tag-column") if wants_tags else None
        self._find_sentences(cfg)
        table.report_columns({"words": [words], "tags": [self._tags], "ids": [self._id]})
        if self._tags and file.is_parquet and not self.tag_names:
            self.tag_names = _class_names(file, table.spellings[self._tags])

    def _find_sentences(self, cfg: TaggedDataConfig) -> None:
        """Decide how records make up sentences. Here, each is one."""
        if cfg.sentence_column:
            raise UserError(f"{self.file.name}: --sentence-column is for CSV and TSV. Make each record a sentence.")

    def _column(self, given: str | None, usual: Collection[str], flag: str) -> str | None:
        if given:
            return self._table.column(given, flag)
        return next((name for name in usual if name in self._table.columns), None)

    def report(self) -> None:
        """The table has reported by itself."""

    def __iter__(self) -> Iterator[Sentence]:
        for line, record in self._table.records():
            where, name = self.file.place(line), record.get(self._id or "")
            name = None if name is None else str(name)
            words, tags = record.get(self._words), record.get(self._tags or "")
            if isinstance(words, str) and tags is None:
                yield Sentence(line, name, checked_text(words, f"{where}: the text"), None)
                continue
            words = [checked_text(word, f"{where}: a word") for word in _items(words, f"{where}: the words")]
            if tags is not None:
                tags = [self._tag(tag, line) for tag in _items(tags, f"{where}: the tags")]
                if len(tags) != len(words):
                    raise UserError(f"{where} has {len(words)} words and {len(tags)} tags. Give each word one tag.")
            yield Sentence(line, name, words, tags)


class _Table(_Records):
    """CSV or TSV. A row holds a sentence as a record does, or it holds one word.

    A sentence of such rows ends where another id starts, or without ids, at a blank row. An empty id continues it.
    """

    def __init__(self, file: TextFile, cfg: TaggedDataConfig, wants_tags: bool) -> None:
        # In TSV, a cell that is only a quotation mark is that word, which a program that quotes would have doubled.
        if not cfg.quoting and any("\t" in line and '"' in line.split("\t") for _, line in file.lines()):
            cfg = dataclasses.replace(cfg, quoting="none")
        super().__init__(file, cfg, wants_tags)

    def _find_sentences(self, cfg: TaggedDataConfig) -> None:
        names = [name for name in _SENTENCE_IDS if name != self._words]
        ids = self._column(cfg.sentence_column, names, "--sentence-column")
        cells = [record[self._words] for _, record in itertools.islice(self._table.records(), _SAMPLE)]
        has_words = 2 * sum(len(cell) <= _SHORT_WORD and " " not in cell for cell in cells) > len(cells)
        may_be_texts = not ids and not self._tags and (self._words in _TEXTS or self._words not in _WORDS)
        self._has_word_rows = bool(cfg.sentence_column) or (has_words and not may_be_texts)
        if ids or self._has_word_rows:  # a column named id may number the words
            self._id = ids

    def __iter__(self) -> Iterator[Sentence]:
        return self._from_word_rows() if self._has_word_rows else super().__iter__()

    def _from_word_rows(self) -> Iterator[Sentence]:
        start, last, name = 0, 0, None
        words: list[str] = []
        tags: list[str | None] = []
        for line, record in self._table.records():
            row_id = record.get(self._id or "") or None
            if words and (row_id not in (None, name) or (name is None and line > last + 1)):
                yield Sentence(start, name, words, tags if self._tags else None)
                words, tags = [], []
            if not words:
                start, name = line, row_id
            words.append(record[self._words])
            tags.append(self._tag(record.get(self._tags or ""), line))
            last = line + sum(cell.count("\n") for cell in record.values())
        yield Sentence(start, name, words, tags if self._tags else None)


def _items(value: Any, subject: str) -> list[Any]:
    """Return a record's list, which may be written as a string with spaces. `subject` starts the error message."""
    if isinstance(value, str) and not value.startswith(("['", '["')):
        return value.split()
    if not isinstance(value, list):
        found = "missing" if value is None else f"not a list, but {excerpt(json.dumps(value))}"
        raise UserError(f"{subject} are {found}. Write them as a JSON list.")
    return value


def _class_names(file: TextFile, column: str) -> list[str]:
    """Return the names that Hugging Face's `datasets` has stored in a Parquet file for a column's numbers, if any."""
    schema = import_extra("pyarrow.parquet", "parquet", f"Reading {file.name}").read_schema(file.path)
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        return list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    except (LookupError, TypeError, ValueError):
        return []
