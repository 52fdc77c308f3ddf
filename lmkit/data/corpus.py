"""The raw text of one split: several files of plain text or JSON Lines, as a stream of UTF-8 chunks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lmkit.data.table import column_name, has_column, json_values, read_json, read_table
from lmkit.data.text import CHUNK, TextFile, cut_at_spaces
from lmkit.errors import UserError, suggestion
from lmkit.messages import notice, warn
from lmkit.progress import progress_bar

_LONGEST_PARAGRAPH = 100_000  # characters; the splitter's time grows faster than the length


class Corpus:
    def __init__(self, files: Sequence[TextFile], json_key: str | None = None, split_sentences: bool = False) -> None:
        """With `json_key` every file is JSON Lines. Without, those named so are, with the key "text"."""
        self.files = files
        self.json_key, self.split_sentences = json_key, split_sentences
        self.size = 0  # bytes of text in the last pass, with one for each line's end
        self._reported: set[str] = set()

    def chunks(self, title: str) -> Iterator[bytes]:
        """One pass, under a progress bar. Each chunk is whole lines that end in LF."""
        with progress_bar(title, sum(file.path.stat().st_size for file in self.files)) as advance:
            after_records, self.size = False, 0
            for file in self.files:
                is_json = self.json_key is not None or file.is_json or self._is_table(file)
                if after_records or (self.split_sentences and file is not self.files[0]):
                    self.size += 1
                    yield b"\n"
                has_text = False
                for chunk in self._records(file, advance) if is_json else self._lines(file, advance):
                    has_text = has_text or bool(chunk.decode().strip())
                    chunk = _by_sentence(chunk) if self.split_sentences else chunk
                    self.size += len(chunk)
                    yield chunk
                if not has_text:
                    raise UserError(f"{file.name} has no text: it is empty or all blank. Give a file with text.")
                after_records = is_json
                self._report(file)

    def _lines(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[bytes]:
        for number, chunk in enumerate(file.checked_chunks(advance)):
            if not number and chunk.startswith(b'{"') and chunk.partition(b"\n")[0].rstrip().endswith(b"}"):
                self._once(warn, f"{file.name} looks like JSON Lines but is read as text. Add --json-key KEY?")
            elif not number and file.suffix in (".csv", ".tsv"):
                self._once(warn, f"{file.name} has no column `text`, so whole lines are read. Add --json-key COLUMN?")
            yield chunk

    def _records(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[bytes]:
        """A record is a document: its lines, with a blank line between it and the next."""
        separator, empty, chunk = b"", 0, bytearray()
        for number, record in self._each_record(file, advance):
            document = self._field(record, f"{file.name}, line {number}").replace("\r\n", "\n").replace("\r", "\n")
            if not document.strip():
                empty += 1
            elif lines := file.checked(number, document.removesuffix("\n") + "\n", one_line=True):
                chunk += separator + lines
                separator = b"\n"
            if len(chunk) > CHUNK:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)
        if empty:
            self._once(notice, f"{file.name}: {empty:,} records have no text and were left out.")

    def _is_table(self, file: TextFile) -> bool:
        """Whether it is a spreadsheet with the text's column. Any other is read as lines."""
        return file.suffix in (".csv", ".tsv") and has_column(file, self.json_key or "text")

    def _each_record(self, file: TextFile, advance: Callable[[float], None]) -> Iterator[tuple[int, Any]]:
        if self._is_table(file):
            yield from read_table(file, lambda columns: column_name(self.json_key or "text") in columns).rows
            return
        for first, text in file.chunks(advance):
            opening = text.lstrip().partition("\n")[0].strip()[:2] if first == 1 else ""
            if opening in ("[", "[{", "{"):  # one value over many lines
                yield from read_json(file)
                return
            for number, line in enumerate(text.split("\n"), first):
                yield from json_values(line, file.name, number)

    def _field(self, record: Any, where: str) -> str:
        key = self.json_key or "text"
        if not isinstance(record, dict):
            raise UserError(f'{where} is not a JSON object. Write one object a line, as in {{"{key}": "..."}}.')
        spelt = [key] if key in record else [name for name in record if column_name(name) == column_name(key)]
        if len(spelt) != 1:
            hint = suggestion(key, record) or f" It has: {', '.join(list(record)[:20])}."
            raise UserError(f"{where} has no key {key!r}.{hint} Name the text's key with --json-key.")
        if not isinstance(text := record[spelt[0]], str):
            kind = "null" if text is None else f"a {type(text).__name__}"
            raise UserError(f"{where}: {key!r} is {kind}, not a string. Mend the record, or change --json-key.")
        return text

    def _report(self, file: TextFile) -> None:
        if file.lone_cr:
            self._once(notice, f"{file.name} has carriage returns without a line feed; each ends a line.")
        if file.bad_lines:
            fate = "were skipped" if file.on_error == "skip" else "had them replaced by U+FFFD"
            self._once(warn, f"{file.name}: {file.bad_lines:,} lines with invalid bytes {fate}.")

    def _once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            say(message)


class _GivenTexts(Corpus):
    def __init__(self, texts: Callable[[], Iterable[str]]) -> None:
        super().__init__([])
        self._texts = texts

    def chunks(self, title: str) -> Iterator[bytes]:
        lines, self.size = (" ".join(text.splitlines()) + "\n" for text in self._texts()), 0
        while chunk := "".join(itertools.islice(lines, 1000)).encode():
            self.size += len(chunk)
            yield chunk
        if not self.size:
            raise UserError("The training data has no text to make a tokenizer from.")


def corpus_of(texts: Callable[[], Iterable[str]]) -> Corpus:
    """For a task's `make_tokenizer`. `texts` is called for each pass, and never for a trained tokenizer."""
    return _GivenTexts(texts)


def _by_sentence(chunk: bytes) -> bytes:
    """A sentence on each line. The rules for English also know the full stops of Chinese and Japanese."""
    import sentencex

    lines = []
    for line in chunk.decode().split("\n")[:-1]:
        parts = cut_at_spaces(line, _LONGEST_PARAGRAPH)
        sentences = (sentence.strip() for part in parts for sentence in sentencex.segment("en", part))
        lines += [sentence for sentence in sentences if sentence] or [""]
    return "".join(f"{line}\n" for line in lines).encode()
