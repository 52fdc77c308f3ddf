"""The table reader gives a file's own rows or an error, and says what it decided."""

import collections
import csv
import io
import itertools
import logging
import random
from pathlib import Path

import pytest

import lmkit
from lmkit.data.readers.table import TableFile

BACKSLASH = {"escapechar": "\\", "doublequote": False}
DIALECTS = {
    "minimal": {},
    "all": {"quoting": csv.QUOTE_ALL},
    "non-numeric": {"quoting": csv.QUOTE_NONNUMERIC},
    "backslash": BACKSLASH,
    "backslash, all": BACKSLASH | {"quoting": csv.QUOTE_ALL},
    "escapes alone": BACKSLASH | {"quoting": csv.QUOTE_NONE},
    "plain": None,
}


def rows_of(content, name="a.tsv", **flags):
    Path(name).write_bytes(content.encode())
    table = lmkit.read_table(lmkit.TextFile(Path(name)), lambda cells: "text" in cells, lmkit.TableConfig(**flags))
    return [list(record.values()) for _, record in table.rows]


def error_of(content, name="a.tsv", **flags):
    with pytest.raises(lmkit.UserError) as caught:
        rows_of(content, name, **flags)
    return str(caught.value)


def random_table(rng, dialect, separator):
    pieces = ["a", "bc", "d e", "7", '"', '"', ",", ";", "|"]
    if dialect != "plain":
        pieces += ["\t", "\n"]
    if dialect in ("minimal", "all", "non-numeric"):
        pieces += ["\r\n", "\\"]
    pieces = rng.sample(pieces, rng.randint(2, len(pieces)))
    width = rng.randint(2, 4)
    rows = [
        ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(width - 1)] + [rng.choice(["x", "0", "1"])]
        for _ in range(rng.randint(1, 8))
    ]
    order = rng.sample(range(width), width)
    return [[row[place] for place in order] for row in rows]


def written(rows, dialect, separator):
    if dialect == "plain":
        return "".join("\t".join(row) + "\n" for row in rows)
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, **DIALECTS[dialect]).writerows(rows)
    return stream.getvalue()


def is_a_spreadsheets(content):
    """Whether a spreadsheet writes these very bytes, with quotes, for another table. That table is then read."""
    again = written(csv.reader(io.StringIO(content), "excel-tab"), "minimal", "\t")
    return '"' in content and content == again.replace("\r", "")


@pytest.mark.parametrize("has_header", [True, False])
def test_random_tables_come_back_as_they_were_or_are_refused(has_header):
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(2500):
        dialect = rng.choice(list(DIALECTS))
        separator = "\t" if dialect == "plain" else rng.choice("\t,;|")
        rows = random_table(rng, dialect, separator)
        header = [["text", "b", "c", "d"][: len(rows[0])]] if has_header else []
        content, name = written(header + rows, dialect, separator), "a.tsv" if separator == "\t" else "a.csv"
        if dialect == "plain" and is_a_spreadsheets(content):
            continue
        expected = [[cell.replace("\r\n", "\n").strip() for cell in row] for row in rows]
        flags = {"no_header": not has_header}
        try:
            found = rows_of(content, name, **flags)
            outcomes["read"] += 1
        except lmkit.UserError:
            quoting = "none" if dialect == "plain" else "backslash" if "escapechar" in DIALECTS[dialect] else "double"
            found = rows_of(content, name, column_separator=separator, quoting=quoting, **flags)
            outcomes["needs flags"] += 1
        assert found == expected, (dialect, content)
    assert outcomes["read"] > 3 * outcomes["needs flags"] > 0


def test_a_stray_quote_or_an_irregular_line_merges_no_rows():
    lines = ["text\tlabel", '"an open start\t1', "calm\t0\t", 'a 7" nail\t1', "grey\t0"]
    assert rows_of("\n".join(lines)) == [['"an open start', "1"], ["calm", "0"], ['a 7" nail', "1"], ["grey", "0"]]
    as_csv = "\n".join(lines).replace("\t", ",")
    assert "a.csv, line 2: a quotation mark" in error_of(as_csv, "a.csv")
    assert len(rows_of(as_csv, "a.csv", quoting="none")) == 4
    assert "line 3 has 1 cells" in error_of('text\tlabel\n"open\t1\nno label\nshut"\t0\n')


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_two_readings_stop_the_reader_and_a_flag_settles_them(name, separator):
    content = 'text,label\nfirst,0\n"open,1\nshut",0\n'.replace(",", separator)
    message = error_of(content, name)
    assert all(words in message for words in ("line 3 can be read in two ways", "--quoting double", "--quoting none"))
    assert rows_of(content, name, quoting="none")[1:] == [['"open', "1"], ['shut"', "0"]]
    assert rows_of(content, name, quoting="double")[1:] == [[f"open{separator}1\nshut", "0"]]


def test_escaped_quotes_and_other_backslashes():
    content = '"text","n"\n"\\"Red Hat\\", in C:\\dir","4"\n'
    assert rows_of(content, "a.csv") == [['"Red Hat", in C:\\dir', "4"]]
    assert rows_of('text,n\n"C:\\dir\\",1\nsay \\n,2\n', "a.csv") == [["C:\\dir\\", "1"], ["say \\n", "2"]]
    assert rows_of('text,n\n"a \\""b\\"" c",1\n', "a.csv") == [['a \\"b\\" c', "1"]]


def test_csv_that_was_typed_by_hand():
    assert rows_of('text, n\n"a, b" , 1\nthe 12" disc, "2"\n', "a.csv") == [["a, b", "1"], ['the 12" disc', "2"]]


def test_the_decisions_and_every_row_that_is_left_out_are_printed(caplog):
    logging.getLogger("lmkit").addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "lmkit"):
        assert rows_of("My title\ntext;n\na;1\n;\nText;N\nb;2\n", "a.csv") == [["a", "1"], ["b", "2"]]
    logging.getLogger("lmkit").removeHandler(caplog.handler)
    assert "--column-separator semicolon --quoting none --header-line 2" in caplog.text
    assert "from line 1 on: 'My title'" in caplog.text
    assert "1 x blank rows, left out:\n    line 4" in caplog.text
    assert "1 x repetitions of the header, left out:\n    line 5" in caplog.text


def test_in_one_column_a_row_like_the_header_is_a_row():
    assert rows_of("text\nup\nTEXT\ntext\n", "a.csv") == [["up"], ["TEXT"], ["text"]]


def test_without_a_header():
    notes = 'news\t4.5\t"Go," he said.\nforum\t1.0\tStay.\tsource\tlicence\nnews\t2.0\tWait, now.\n'
    assert [row[2] for row in rows_of(notes, "a.csv", no_header=True)] == ['"Go," he said.', "Stay.", "Wait, now."]
    assert "--column-separator" in error_of("warm;3,5\ncold;1,5\n", "a.csv", no_header=True)
    assert "line 3 has 3 cells" in error_of("1,a\n2,b\n3,c,d\n", "a.csv", no_header=True)


def test_json_keys_that_differ_only_in_spelling_are_both_kept():
    assert rows_of('{"_id": 1, "id": 2, "text": "a"}\n', "a.jsonl") == [[1, 2, "a"]]


def test_a_json_record_may_go_over_several_lines():
    assert rows_of('{"text": "a"}\n{"text":\n "b"}\n{"text": "c"}\n', "a.jsonl") == [["a"], ["b"], ["c"]]


def test_rows_come_before_the_file_is_read_to_its_end():
    Path("a.tsv").write_text("text\tn\n" + "some words\t1\n" * 200_000 + "a short row\n")
    records = TableFile(lmkit.TextFile(Path("a.tsv")), bool).records()
    assert [line for line, _ in itertools.islice(records, 2)] == [2, 3]
    with pytest.raises(lmkit.UserError, match="line 200002 has 1 cells"):
        list(records)


@pytest.mark.parametrize("title", ["People, by town;", "People, by town, age, and trade;;", "People;;"])
def test_a_comma_in_a_spreadsheets_title_is_not_taken_for_the_separator(title):
    Path("people.csv").write_text(f"{title}\nName;Town\nAda;London\nAlan;Wilmslow\n")
    grid = lmkit.read_grid(lmkit.TextFile(Path("people.csv")))
    assert grid == [["Name", "Town"], ["Ada", "London"], ["Alan", "Wilmslow"]]


def test_a_tsv_with_a_quoted_header_and_a_bare_quote_is_refused_with_a_flag_that_reads_it():
    content = '"text"\t"n"\na 7" nail\t1\n"a\tb"\t2\n'
    assert all(words in error_of(content) for words in ("line 3 has 3 cells", "--quoting double"))
    assert rows_of(content, quoting="double") == [['a 7" nail', "1"], ["a\tb", "2"]]


def test_the_lines_after_a_skipped_one_keep_their_numbers():
    Path("a.tsv").write_bytes(b"caf\xe9\ntext\tn\na\t1\ncaf\xe9\t2\nb\t3\n")
    file = lmkit.TextFile(Path("a.tsv"), on_error="skip")
    table = lmkit.read_table(file, lambda cells: "text" in cells, lmkit.TableConfig(header_line=2))
    assert table.rows == [(3, {"text": "a", "n": "1"}), (5, {"text": "b", "n": "3"})]
    assert file.bad_lines == 2
