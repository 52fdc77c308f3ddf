"""The raw text of one split: its files of plain text or records, read as one stream of UTF-8 chunks."""

import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lmkit.data.readers.json_records import json_values, read_json
from lmkit.data.readers.long_lines import cut_line, decoded_parts, is_long_line, split_chunk
from lmkit.data.readers.table import TableFile
from lmkit.data.readers.table_format import TableConfig, column_name, has_column
from lmkit.data.readers.text import CHUNK, SURROGATE, TextFile, cut_at_spaces
from lmkit.errors import UserError, suggestion
from lmkit.messages import notice, warn
from lmkit.progress import progress_bar

# The most characters that are split into sentences at once, since the time grows faster than the length.
_LONGEST_PARAGRAPH = 100_000
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_RECORD_WITH_TEXT = re.compile(rb'\s*\{[^\n]*?"text"\s*:\s*"')
_WIKIEXTRACTOR_TAG = re.compile(rb'^<doc id="[^\n]* title="[^\n]*>$', re.MULTILINE)
_SEARCHED = 1 << 16  # the number of first bytes of a file that are searched for signs of another format


class Corpus:
    """The text of one split, which can be streamed any number of times. A blank line separates documents.

    Args:
        files: The files, in order. A file of records (JSON, Parquet or a table) gives one document for each record.
        json_key: The key or column that holds a record's text. If it is given, every file is read as records. Otherwise
            only the files that look like records are, with the key "text".
        split_sentences: Put each sentence on a line of its own.
        table_format: The user's flags for CSV and TSV files.
    """

    def __init__(
        self,
        files: Sequence[TextFile],
        json_key: str | None = None,
        split_sentences: bool = False,
        table_format: TableConfig | None = None,
    ) -> None:
        self.files = files
        self.json_key, self.split_sentences = json_key, split_sentences
        self.size = 0  # the bytes of text in the last pass, counting one for each line ending
        self._reported: set[str] = set()
        self._table_format = table_format
        self._tables: dict[Path, TableFile] = {}

    def chunks(self, title: str) -> Iterator[bytes]:
        """Yield the text as UTF-8, in chunks of whole lines that end in a line feed.

        A very long line is a chunk of its own. `title` labels the progress bar.
        """
        with progress_bar(title, sum(file.path.stat().st_size for file in self.files)) as advance:
            after_records, self.size = False, 0
            for file in self.files:
                is_json = self._has_records(file)
                if after_records or (self.split_sentences and file is not self.files[0]):
                    self.size += 1
                    yield b"\n"
                has_text = False
                chunks = self._records(file, advance) if is_json else self._lines(file, advance)
                chunks = itertools.chain.from_iterable(map(split_chunk, chunks))
                if self.split_sentences:
                    chunks = itertools.chain.from_iterable(map(_by_sentence, chunks))
                for chunk in chunks:
                    has_text = has_text or any(text.strip() for text in decoded_parts(chunk))
                    self.size += len(chunk)
                    yield chunk
                if not has_text:
                    raise UserError(f"{file.name} has no text: it is empty or all blank. Give a file with text.")
                after_records = is_json
                self._report(file)

    def _has_records(self, file: TextFile) -> bool:
        """Return whether to read the file as records. Without a suffix, as for a pipe, its first line decides."""
        if self.json_key is not None or file.is_json or self._is_table(file):
            return True
        if file.suffix:
            return False
        first_chunk = next(file.checked_chunks(lambda _: None), b"")
        if not (_JSON_START.match(first_chunk) and _RECORD_WITH_TEXT.match(first_chunk)):
            return False
        self._once(notice, f'{file.name} is read as JSON Lines, with the key "text".', about="JSON Lines")
        return True

    def _lines(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[bytes]:
        for number, chunk in enumerate(file.checked_chunks(advance)):
            if not number:
                self._warn_of_format(file, chunk[:_SEARCHED])
            yield chunk

    def _warn_of_format(self, file: TextFile, start: bytes) -> None:
        """Warn if a file that is read as plain text seems to be something else."""
        if _JSON_START.match(start):
            self._once(warn, f"{file.name} looks like JSON Lines but is read as text. Add --json-key KEY?")
        elif _WIKIEXTRACTOR_TAG.search(start):
            message = (
                f"{file.name} looks like WikiExtractor's default output. Its <doc> lines are read as text, and blank "
                "lines end documents inside articles. Run WikiExtractor with --json, and give those files."
            )
            self._once(warn, message, about="WikiExtractor")
        elif file.suffix in (".csv", ".tsv"):
            self._once(warn, f"{file.name} has no column `text`, so whole lines are read. Add --json-key COLUMN?")

    def _records(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[bytes]:
        """Yield the texts of a file's records in chunks of whole lines, with a blank line between records."""
        separator, empty, chunk = b"", 0, io.BytesIO()
        for number, record in self._each_record(file, advance):
            document = self._field(record, file.place(number)).replace("\r\n", "\n").replace("\r", "\n")
            if not document or document.isspace():
                empty += 1
            elif len(document) > CHUNK and not SURROGATE.search(document):  # encode in parts, to avoid a whole copy
                chunk.write(separator)
                chunk.writelines(document[start : start + CHUNK].encode() for start in range(0, len(document), CHUNK))
                chunk.write(b"" if document.endswith("\n") else b"\n")
                separator = b"\n"
            elif lines := file.checked(number, document.removesuffix("\n") + "\n", one_line=True):
                chunk.writelines([separator, lines])
                separator = b"\n"
            if chunk.tell() > CHUNK:
                yield chunk.getvalue()
                chunk = io.BytesIO()
        yield chunk.getvalue()
        if empty:
            self._once(notice, f"{file.name}: {empty:,} records have no text and were left out.")

    def _is_table(self, file: TextFile) -> bool:
        """Return whether to read the file as a table: a table flag is given, or its header has the text's column."""
        cfg = self._table_format
        if cfg and not file.is_json and (cfg.column_separator or cfg.quoting or cfg.no_header or cfg.header_line):
            return True
        return file.suffix in (".csv", ".tsv") and has_column(file, self.json_key or "text")

    def _table(self, file: TextFile) -> TableFile:
        if file.path not in self._tables:
            key = self.json_key or "text"
            table = TableFile(file, lambda cells: column_name(key) in cells, self._table_format)
            table.report_columns({"text": [table.column(key, "--json-key")]})
            self._tables[file.path] = table
        return self._tables[file.path]

    def _each_record(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[tuple[int, Any]]:
        if self._is_table(file):
            yield from self._table(file).records()
            advance(file.path.stat().st_size)
            return
        for first, text in file.chunks(advance):
            opening = text.lstrip().partition("\n")[0].strip()[:2] if first == 1 else ""
            if opening == "{" or opening.startswith("["):  # one value over many lines
                yield from read_json(file)
                return
            lines = text.split("\n")
            del text  # a very long line is then in memory once, not twice
            for number, line in enumerate(lines, first):
                yield from json_values(line, file.name, number)

    def _field(self, record: Any, where: str) -> str:
        """Return the text of a record, or raise a `UserError` that starts with `where`."""
        key = self.json_key or "text"
        if not isinstance(record, dict):
            raise UserError(f'{where} is not a JSON object. Write one object a line, as in {{"{key}": "..."}}.')
        matching_keys = [key] if key in record else [name for name in record if column_name(name) == column_name(key)]
        if len(matching_keys) != 1:
            hint = suggestion(key, record) or f" It has: {', '.join(list(record)[:20])}."
            raise UserError(f"{where} has no key {key!r}.{hint} Name the text's key with --json-key.")
        if not isinstance(text := record[matching_keys[0]], str):
            kind = "null" if text is None else f"a {type(text).__name__}"
            raise UserError(f"{where}: {key!r} is {kind}, not a string. Mend the record, or change --json-key.")
        return text

    def _report(self, file: TextFile) -> None:
        if file.lone_cr:
            self._once(notice, f"{file.name} has carriage returns without a line feed; each ends a line.")
        if file.bad_lines:
            outcome = "were skipped" if file.on_error == "skip" else "had them replaced by U+FFFD"
            self._once(warn, f"{file.name}: {file.bad_lines:,} lines with invalid bytes {outcome}.")

    def _once(self, say: Callable[[str], None], message: str, about: str | None = None) -> None:
        """Print a message, but only once. Of messages with the same `about`, only the first is printed."""
        if (about or message) not in self._reported:
            self._reported.add(about or message)
            say(message)


class _GivenTexts(Corpus):
    """A corpus whose texts come from a function instead of files. Each text becomes one line."""

    def __init__(self, texts: Callable[[], Iterable[str]]) -> None:
        super().__init__([])
        self._texts = texts

    def chunks(self, title: str) -> Iterator[bytes]:
        lines, self.size = (" ".join(text.splitlines()) + "\n" for text in self._texts()), 0
        while chunk := "".join(itertools.islice(lines, 1000)).encode():
            self.size += len(chunk)
            yield from split_chunk(chunk)
        if not self.size:
            raise UserError("The training data has no text to make a tokenizer from.")


def corpus_of(texts: Callable[[], Iterable[str]]) -> Corpus:
    """Wrap texts as a corpus on which `make_tokenizer`, in `Task.preprocess`, can train a tokenizer.

    Args:
        texts: A function that returns the training texts. It is called once for each pass over them, and not at all if
            the user has named a tokenizer that is already trained.
    """
    return _GivenTexts(texts)


def _by_sentence(chunk: bytes) -> Iterator[bytes]:
    """Yield the same text with one sentence on each line. A blank line stays a blank line."""
    if is_long_line(chunk):
        is_blank = True
        for part in cut_line(chunk, _LONGEST_PARAGRAPH):
            if sentences := _sentence_lines(part):
                is_blank = False
                yield from split_chunk(sentences.encode())
        if is_blank:
            yield b"\n"
    else:
        lines = chunk.decode().split("\n")[:-1]
        texts = []
        for line in lines:
            parts = cut_at_spaces(line, _LONGEST_PARAGRAPH)
            texts.append("".join(map(_sentence_lines, parts)) or "\n")
        yield from split_chunk("".join(texts).encode())


def _sentence_lines(paragraph: str) -> str:
    """Put each sentence on a line. sentencex's English rules also split at Chinese and Japanese full stops."""
    import sentencex

    sentences = (sentence.strip() for sentence in sentencex.segment("en", paragraph))
    return "".join(f"{sentence}\n" for sentence in sentences if sentence)
