"""Checking, repairing, tokenizing and storing records in ReasonBERT's schema.

A record has a query sentence, and tables and passages (its evidence) that share a pair of entities with it.
"""

import collections
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import lmkit

from .evidence import Encoded, EvidenceWriter, TextEncoder, cell_table, entity_id
from .ranks import table_ranks

_REMEMBERED = 1 << 16  # duplicates are recognized among this many recent tables and passages
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)

Marks = dict[str, set[tuple[int, ...]]]  # each entity's (start, end) characters, in a table after (row, column)


class _Stored(NamedTuple):
    """A written table or passage: its number in the data folder, its tokens' offsets, and each entity's rows."""

    number: int
    offsets: np.ndarray
    rows: dict[str, set[int]]  # the rows that mention each entity; a passage is row 0


class RecordWriter:
    """Writes one split's pretraining records: each a query sentence, and tables or passages that share its entities."""

    def __init__(self, out: lmkit.FolderWriter, split: str, encoder: TextEncoder, stack: contextlib.ExitStack) -> None:
        self.repairs = lmkit.Findings()
        self.kinds = collections.Counter[tuple[bool, bool]]()  # counts records by (has tables, has passages)
        self._queries = stack.enter_context(out.split(split))
        self._records = stack.enter_context(out.split(f"{split}.record", np.uint8))
        self._sizes = stack.enter_context(out.split(f"{split}.size", np.int32))
        self._evidence, self._encoder = EvidenceWriter(out, split, stack), encoder
        self._stored: collections.OrderedDict[bytes, _Stored] = collections.OrderedDict()
        self._where = ""  # the location of the current record, for messages
        self._longest = [0, 0]  # the tokens of its longest table, and of its longest passage

    def add_all(self, records: Iterable[tuple[str, Any]], unreadable: lmkit.Findings) -> None:
        """Store pretraining records, given as (place in the input, record). Note malformed ones in `unreadable`."""
        for where, record in records:
            self._where = where
            try:
                self._add(record)
            except lmkit.UserError as error:
                unreadable.add("records that are not in the schema", str(error))
            except _MALFORMED as error:
                detail = f"the key {error} is missing" if isinstance(error, KeyError) else "a value is of a wrong kind"
                unreadable.add("records that are not in the schema", f"{self._where}: {detail}")

    def _add(self, record: Mapping[str, Any]) -> None:
        query = self._encoder.passage(lmkit.checked_text(record["s1_text"], f"{self._where}: s1_text"))
        by_table = record.get("table_pairs") or []
        by_sentence = record.get("sentence_pairs") or record.get("pairs") or []
        marks = _marks(record["s1_all_links"].items())
        for pair in (pair for table in by_table for pair in table["pairs"]):
            _marks(zip(pair["pair"], pair.get("s1_pair_locs") or ([], []), strict=True), marks)
        mentions = self._mentions(query, self._inside(query.text, marks))
        in_query = {entity for entity, *_ in mentions}
        self._longest = [0, 0]
        tables = [found for table in by_table if (found := self._table(table, in_query))]
        passages = [found for pair in by_sentence if (found := self._sentence_pair(pair, in_query))]
        if not tables and not passages:
            self.repairs.add("records without usable evidence, left out", self._where)
            return
        self.kinds[bool(tables), bool(passages)] += 1
        numbered = [[entity_id(entity), *span] for entity, *span in mentions]
        self._queries.add(query.ids)
        self._records.add(json.dumps([numbered, tables, passages], separators=(",", ":")))
        self._sizes.add([*self._longest, len(passages)])

    def _table(self, table: Mapping[str, Any], in_query: set[str]) -> list[Any] | None:
        """Store a table, and return [its number, [[entity id, entity id, numbers of the rows with both], ...]].

        Only entities in `in_query`, those of the query sentence, count. Returns None if no row has a pair of them.
        """
        rows = [["" if cell is None else cell for cell in row] for row in table["text"]]
        if not any(map(any, rows)):
            self.repairs.add("empty tables, left out", self._where)
            return None
        marks: Marks = {}
        located = [
            (entity, places)
            for pair in table["pairs"]
            for both in pair["table_pair_locs"].values()
            for entity, places in zip(pair["pair"], both, strict=True)
        ]
        for entity, places in [*_cell_links(table.get("all_links") or {}), *located]:
            marks.setdefault(str(entity), set()).update((int(r), int(c), int(s), int(e)) for (r, c), (s, e) in places)
        given = [table.get(key) for key in ("index", "value_ranks", "value_inv_ranks")]
        stored = self._once([rows, given], marks, lambda: self._store_table(rows, given, marks))
        pairs = []
        for pair in table["pairs"]:
            shared = self._rows_with(pair["pair"], stored, in_query) & set(map(int, pair["table_pair_locs"]))
            if shared:
                pairs.append([*(entity_id(str(entity)) for entity in pair["pair"]), sorted(shared)])
        self._longest[0] = max(self._longest[0], len(stored.offsets) if pairs else 0)
        return [stored.number, pairs] if pairs else None

    def _sentence_pair(self, pair: Mapping[str, Any], in_query: set[str]) -> list[Any] | None:
        """Store the passages that mention two entities of the query sentence. Return None if none of them is usable.

        Otherwise return [entity id, entity id, [[passage number, first, end], ...]], where [first, end) are the tokens
        of the passage's sentence that mentions both.
        """
        found = []
        for passage in pair["s2s"]:
            text = lmkit.checked_text(passage["text"], f"{self._where}: a passage")
            marks = _marks((passage.get("all_links") or {}).items())
            _marks(zip(pair["pair"], passage["pair_locs"], strict=True), marks)
            stored = self._once(text, marks, lambda: self._store_passage(text, marks))  # noqa: B023
            if self._rows_with(pair["pair"], stored, in_query):
                start, end = map(int, passage.get("s_loc") or (0, len(text)))
                if not 0 <= start < end <= len(text):
                    self.repairs.add("matching sentences outside their passage, taken as all of it", self._where)
                    start, end = 0, len(text)
                found.append([stored.number, *lmkit.token_spans(text, stored.offsets, [(start, end)])[0]])
                self._longest[1] = max(self._longest[1], len(stored.offsets))
        return [*(entity_id(str(entity)) for entity in pair["pair"]), found] if found else None

    def _rows_with(self, pair: Sequence[Any], stored: _Stored, in_query: set[str]) -> set[int]:
        """Return the numbers of the table rows in `stored` that mention both entities in `pair`. A passage is row 0.

        The result is empty if either entity is missing from `in_query`, the entities of the query sentence.
        """
        first, second = map(str, pair)
        rows = stored.rows.get(first, set()) & stored.rows.get(second, set())
        if first == second or not rows or not {first, second} <= in_query:
            self.repairs.add("evidence whose pair is not marked in both it and the query, left out", self._where)
            return set()
        return rows

    def _once(self, content: Any, marks: Marks, store: Callable[[], _Stored]) -> _Stored:
        """Call `store` to write a table or passage, and return its result. A recent duplicate is not rewritten."""
        serialized = json.dumps([content, sorted((entity, sorted(places)) for entity, places in marks.items())])
        key = hashlib.blake2b(serialized.encode(), digest_size=16).digest()
        self._stored[key] = self._stored.pop(key) if key in self._stored else store()
        if len(self._stored) > _REMEMBERED:
            self._stored.popitem(last=False)
        return self._stored[key]

    def _store_passage(self, text: str, marks: Marks) -> _Stored:
        encoded = self._encoder.passage(text)
        return self._store(encoded, None, marks, self._mentions(encoded, self._inside(text, marks)))

    def _store_table(self, written: list[list[Any]], given: list[Any], marks: Marks) -> _Stored:
        width = max(map(len, written))
        if min(map(len, written)) < width:
            self.repairs.add("tables with ragged rows, filled with empty cells", self._where)
        rows = [[lmkit.checked_text(cell, f"{self._where}: a cell") for cell in row] for row in written]
        rows = [row + [""] * (width - len(row)) for row in rows]
        # Each cell's index, rank and inverse rank: computed here, and overwritten by those that the record gives.
        arrays = [np.indices((len(rows), width)).transpose(1, 2, 0)]
        if None in given[1:]:
            arrays.extend(map(np.array, table_ranks(rows)))
        else:
            arrays.extend(np.zeros((2, len(rows), width), np.int64))
        for array, values in zip(arrays, given, strict=True):
            for number, row in enumerate((values or [])[: len(rows)]):
                array[number, : len(row)] = np.reshape(row, (-1, *array.shape[2:]))[:width]
        encoded = self._encoder.table(rows)
        spans = []
        for entity, (row, column, start, end) in _each(marks):
            if 0 <= row < len(rows) and 0 <= column < width and 0 <= start < end <= len(rows[row][column]):
                at = encoded.cell_starts[row * width + column]
                spans.append((entity, at + start, at + end))
            else:
                self.repairs.add("spans outside their text, left out", self._where)
        return self._store(encoded, cell_table(encoded, *arrays), marks, self._mentions(encoded, spans))

    def _store(
        self, encoded: Encoded, cells: np.ndarray | None, marks: Marks, mentions: list[tuple[str, int, int]]
    ) -> _Stored:
        row_ends = [len(encoded.ids)] if cells is None else cells[:, -1, 1]
        rows = collections.defaultdict(set)
        for entity, first, _ in mentions:
            rows[entity].add(int(np.searchsorted(row_ends, first, "right")))
        placeless = [(entity, 0, 0) for entity in marks if entity not in rows]
        numbered = [(entity_id(entity), *span) for entity, *span in mentions + placeless]
        return _Stored(self._evidence.add(encoded.ids, cells, numbered), encoded.offsets.astype(np.int32), dict(rows))

    def _inside(self, text: str, marks: Marks) -> list[tuple[str, int, int]]:
        """Return the entity mentions in `marks` as (entity, start, end) characters, without those outside `text`."""
        spans = [(entity, start, end) for entity, (start, end) in _each(marks)]
        kept = [span for span in spans if 0 <= span[1] < span[2] <= len(text)]
        if len(kept) < len(spans):
            self.repairs.add("spans outside their text, left out", self._where, len(spans) - len(kept))
        return kept

    def _mentions(self, encoded: Encoded, spans: list[tuple[str, int, int]]) -> list[tuple[str, int, int]]:
        """Convert character spans to token spans, in the text's order. Overlapping spans of one entity are merged."""
        entities = [entity for entity, *_ in spans]
        merged: list[tuple[str, int, int]] = []
        for entity, (first, end) in sorted(zip(entities, encoded.spans([span[1:] for span in spans]), strict=True)):
            if first == end:
                self.repairs.add("spans without a token, left out", self._where)
            elif merged and merged[-1][0] == entity and first < merged[-1][2]:
                merged[-1] = (entity, merged[-1][1], max(end, merged[-1][2]))
            else:
                merged.append((entity, first, end))
        return sorted(merged, key=lambda mention: mention[1:])


def _marks(links: Iterable[tuple[Any, Any]], marks: Marks | None = None) -> Marks:
    """Add (entity, character spans) pairs to `marks`, or to a new dict of spans by entity, and return it."""
    marks = {} if marks is None else marks
    for entity, spans in links:
        marks.setdefault(str(entity), set()).update((int(start), int(end)) for start, end in spans)
    return marks


def _each(marks: Marks) -> Iterator[tuple[str, tuple[int, ...]]]:
    return ((entity, place) for entity, places in marks.items() for place in sorted(places))


def _cell_links(links: Iterable[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yield (entity, places) from a table's `all_links`, keeping only places like [[row, column], [start, end]].

    Malformed places are no error, because ReasonBERT's own loader reads only the entities' names.
    """
    for entity in links:
        places = links[entity] if isinstance(links, Mapping) and isinstance(links[entity], list) else []
        yield entity, [place for place in places if _has_two_items(place) and all(map(_has_two_items, place))]


def _has_two_items(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def texts_of(records: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yield the sentences, table rows and passages of pretraining records, for training a tokenizer.

    Malformed records are skipped here and reported later.
    """
    for _, record in records:
        with contextlib.suppress(*_MALFORMED):
            texts = [record["s1_text"]]
            texts += [" ".join(map(str, row)) for table in record.get("table_pairs") or [] for row in table["text"]]
            pairs = record.get("sentence_pairs") or record.get("pairs") or []
            texts += [passage["text"] for pair in pairs for passage in pair["s2s"]]
            yield from [lmkit.checked_text(text, "") for text in texts]
