"""Finding out what an input file of `sentence_embedding` holds: lines, pairs, triplets or scored pairs."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence

from lmkit.config import option
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import ID_COLUMNS, TableConfig, column_name
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import notice, warn

# The normalized names of the columns that are found without a flag. The first that a table has are used.
_FIRSTS = ("anchor", "query", "question", "text", "sentence")
_SECONDS = ("positive", "pos", "answer", "passage", "document", "textpair", "textb")
_TEXTS = (
    *((first, second) for second in _SECONDS for first in _FIRSTS),
    *(("sent0", "sent1"), ("sent1", "sent2"), ("premise", "hypothesis"), ("#1string", "#2string")),
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "text", "question") for a, b in ("12", "ab")),
    *(("text",), ("sentence",)),
)
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?\d*")
_SCORES = ("score", "similarity", "similarityscore", "relatednessscore", "label", "goldlabel", "isduplicate", "quality")
# A line of the STS Benchmark's own files: genre, file, year, id, score and the two sentences.
_STS_BENCHMARK = re.compile(r"main-[a-z]+\t[^\t]+\t[^\t]+\t\d+\t[\d.]+\t[^\t]+\t")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")
# A cell that may be a score, the name of a column that only numbers things, and the rows in which scores are sought.
_SCORE_LIKE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)? ?%?|true|false|yes|no")
_ID_LIKE = re.compile(r".*(?<!val)(id|idx|index)\d*|unnamed:\d+")
_SURVEYED_ROWS = 1000
# The labels of natural language inference, in which 0 is entailment. SNLI marks a missing label by - or -1.
_NLI_WORDS = {"entailment", "neutral", "contradiction", "not_entailment"}
_NLI_NUMBERS = {"0", "1", "2", "-1", "-", ""}


@dataclasses.dataclass(kw_only=True)
class ColumnsConfig(TableConfig):
    """The options that name a table's columns. Each applies to those of the tables that have such a column."""

    text_column: str | None = option(
        None,
        "the column that holds the first text; with this flag, other texts are read only from columns that flags name "
        "(default: found by its name, such as anchor, query, sentence1 or text)",
        aliases=("text_key", "json_key"),
    )
    pair_column: str | None = option(
        None, "the column that holds the second text (default: found by its name, such as positive or sentence2)"
    )
    negative_column: list[str] = option(
        [], "a column that holds a negative text; may be repeated (default: those named negative, negative_1, ...)"
    )
    score_column: str | None = option(
        None,
        "the column that holds a pair's similarity, on any scale on which higher is more similar (default: found by "
        "its name, such as score or label)",
        aliases=("label_column",),
    )
    id_column: str | None = option(
        None,
        "the column that holds each row's id, which predictions repeat (default: id, idx or index, or else the row's "
        "number)",
    )

    def named_columns(self) -> list[tuple[str, str]]:
        """Return (flag, column) for each column that the user has named."""
        named = [("--text-column", self.text_column), ("--pair-column", self.pair_column)]
        named += [("--negative-column", name) for name in self.negative_column]
        named += [("--score-column", self.score_column), ("--id-column", self.id_column)]
        return [(flag, name) for flag, name in named if name]


@dataclasses.dataclass
class Source:
    """An input file. A table has the names of its columns, and a file of plain lines has no table."""

    file: TextFile
    table: TableFile | None = None
    texts: Sequence[str] = ("text",)
    score: str | None = None
    id: str | None = None

    @property
    def kind(self) -> str:
        """What the samples are, for messages."""
        if self.score:
            return "scored pairs"
        names = {1: "single texts", 2: "pairs", 3: "triplets"}
        return names.get(len(self.texts), f"pairs with {len(self.texts) - 2} negatives")


def open_table(file: TextFile, cfg: ColumnsConfig) -> TableFile | None:
    """Open the file as a table, or return None if it has plain lines."""
    named = {column_name(name) for _, name in cfg.named_columns()}

    def is_header(cells: Sequence[str]) -> bool:
        return bool(named.intersection(cells) or _known_texts(cells))

    first = next((line for _, line in file.lines() if line.strip()), "")
    if _STS_BENCHMARK.match(first):
        return TableFile(file, is_header, TableConfig(column_separator="tab", quoting="none", no_header=True))
    is_table = file.is_json or file.suffix in (".csv", ".tsv") or (not file.suffix and first.startswith('{"'))
    is_table = is_table or bool(cfg.column_separator or cfg.quoting or cfg.header_line)
    if not is_table and "\t" in first:
        is_table = cfg.no_header or is_header([column_name(cell) for cell in first.split("\t")])
        if not is_table:
            warn(f"{file.name} has tabs, and is read as plain lines. If it is a table, add --no-header.")
    elif not is_table and first.startswith('{"'):
        warn(f"{file.name} looks like JSON Lines, and is read as plain lines. If it is, name it *.jsonl.")
    return TableFile(file, is_header, cfg) if is_table else None


def choose_columns(table: TableFile, cfg: ColumnsConfig, predicting: bool) -> Source:
    """Choose a table's columns, and print the choice. For predicting, negatives and scores are not read."""

    def present(*names: str | None) -> list[str]:
        return [column_name(name) for name in names if name and column_name(name) in table.columns]

    first, second, negatives = present(cfg.text_column), present(cfg.pair_column), present(*cfg.negative_column)
    scores, ids = present(cfg.score_column), present(cfg.id_column, *ID_COLUMNS)
    if first:
        texts = first + second + negatives
    elif table.dialect and not table.dialect.has_header:
        texts, scores = _by_position(table, second + negatives + scores + ids)
    else:
        texts = _known_texts(table.columns)
        if not texts and (second or predicting):
            texts = present(*_FIRSTS, *_SECONDS)[:1]
        if not texts:
            raise table.missing_column("no columns that are plainly the texts.", "--text-column and --pair-column")
        texts = texts[:1] + (second or texts[1:]) + (negatives or list(filter(_NEGATIVE.fullmatch, table.columns)))
        negatives = negatives or list(filter(_NEGATIVE.fullmatch, texts))
    if (negatives and len(texts) == len(negatives) + 1) or (scores and len(texts) != 2):
        raise UserError(
            f"{table.name}: negatives and scores each need a pair of texts, and exclude each other. "
            "Name the pair with --text-column and --pair-column."
        )
    if predicting:
        texts, scores = texts[:2], []
    elif len(texts) == 2:
        is_named, scores = bool(scores), scores or present(*_SCORES)
        if scores:
            _refuse_nli_labels(table, texts, scores[0], is_named)
    source = Source(table.file, table, texts, scores[0] if scores else None, ids[0] if ids else None)
    if len({*texts, source.score}) <= len(texts):
        raise UserError(f"{table.name}: one column is named for two purposes. See --text-column and --pair-column.")
    table.report_columns({"texts": texts, "score": [source.score], "id": [source.id]})
    if source.kind == "pairs" and not predicting:
        _warn_of_unused_scores(table, [*texts, *ids])
    return source


def _cell(record: Record, column: str) -> str:
    value = record.get(column)
    return "" if value is None else unicodedata.normalize("NFKC", str(value)).strip().casefold()


def _refuse_nli_labels(table: TableFile, texts: list[str], column: str, is_named: bool) -> None:
    """Refuse scores that seem to be labels of natural language inference. Numbers pass if the user named the column."""
    labels = set()
    for _, record in table.records():
        label = re.sub(r"[.,]0+$", "", _cell(record, column))
        labels.add(label)
        if label not in _NLI_NUMBERS:
            break
    message = (
        f"{table.name}: the column {table.spellings[column]!r} seems to have the labels of natural language inference, "
        "which are no similarities. Make triplets of a premise, an entailment and a contradiction."
    )
    if labels & _NLI_WORDS:
        raise UserError(message)
    has_three_classes = column.endswith("label") and "2" in labels and labels <= _NLI_NUMBERS
    if not is_named and (has_three_classes or texts == ["premise", "hypothesis"]):
        raise UserError(f"{message} If a higher number does mean more similar, name the column with --score-column.")


def _warn_of_unused_scores(table: TableFile, used: Sequence[str]) -> None:
    """Warn of each unused column that may say how well a pair matches, since every pair is taken as a match."""
    records = [record for _, record in itertools.islice(table.records(), _SURVEYED_ROWS)]
    for column in table.columns:
        if column in used or _ID_LIKE.fullmatch(column):
            continue
        cells = [cell for record in records if (cell := _cell(record, column))]
        scores = [cell for cell in cells if _SCORE_LIKE.fullmatch(cell) or cell in _NLI_WORDS]
        if 2 * len(scores) > len(cells):
            name = table.spellings[column]
            warn(
                f"{table.name}: every row is taken as a matching pair, and the column {name!r} is not used. If it says "
                f"how similar the texts are, add --score-column {name!r}."
            )


def _known_texts(columns: Sequence[str]) -> list[str]:
    return next((list(names) for names in _TEXTS if set(names) <= set(columns)), [])


def _by_position(table: TableFile, named: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns of the texts and of the score in a table without a header, if its layout is a usual one."""
    _, row = next(table.records())
    cells = [row.get(column, "") for column in table.columns]
    numbers = [column for column, cell in zip(table.columns, cells, strict=True) if _NUMBER.fullmatch(cell)]
    if not named:
        if _STS_BENCHMARK.match("\t".join(cells)):
            notice(f"{table.name} has the layout of the STS Benchmark.")
            return ["6", "7"], ["5"]
        if len(cells) <= 3 and not numbers:
            return table.columns, []
        if len(cells) == 3 and numbers == ["3"]:
            return ["1", "2"], numbers
    raise table.missing_column("no header to tell which columns are the texts.", "--text-column and --pair-column")
