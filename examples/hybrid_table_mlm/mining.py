"""Mining ReasonBERT's pretraining records from tables with linked passages.

Each sentence with two entities becomes a query. Its evidence is the table rows and other sentences with the same two.
"""

import collections
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import sentencex

import lmkit

from .linked_tables import LinkedTable
from .mentions import VALUE, Lexicon, Links, Names
from .ranks import table_ranks

T = TypeVar("T")
Pair = tuple[str, str]
Record = dict[str, Any]

MOST_EVIDENCES = 3  # the most tables of a query, and the most passages of an entity pair
MOST_PAIRS = 6  # the most entity pairs of a query, for tables and for passages
MOST_ENTITIES = 24  # a sentence or a row with more entities is a mere list, and is not used
COMMON = 40  # a pair that occurs more often, such as a city and its country, is poor evidence


class Sentence(NamedTuple):
    """A sentence of a passage, with its span of characters there and its entities' mentions."""

    link: str  # the link of its passage
    start: int
    end: int
    text: str
    links: Links


@dataclasses.dataclass
class _MarkedTable:
    """A table with the places of the entities in its cells."""

    fields: Record  # the table's keys that are the same in every record
    rows: list[dict[str, list[Any]]]  # for each row, each entity's [[row, column], [start, end]]
    text: str


def is_held_out(name: str, share: float, seed: int) -> bool:
    """Return whether the passage or table `name` goes into the validation split, which gets about `share` of them.

    A hash of the name and the seed decides, so adding data moves nothing between the splits.
    """
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8]) < share * 2**64


class Miner:
    """Makes pretraining records: each is a sentence, with the tables and passages that share two of its entities.

    All texts are held in memory.

    Args:
        tables: The tables by name, with their passages.
        valid_share: The share of passages that is held out for validation.
        seed: Decides the split and the choice among too much evidence.
    """

    def __init__(self, tables: Mapping[str, LinkedTable], valid_share: float, seed: int) -> None:
        self.skipped, self._seed = lmkit.Findings(places=0), seed
        self._passages = {link: text for table in tables.values() for link, text in table.passages.items()}
        self._links: dict[str, Links] = {}
        self._sentences: list[Sentence] = []
        self._tables: list[_MarkedTable] = []
        self._sentences_of: dict[Pair, list[Sentence]] = collections.defaultdict(list)
        self._rows_of: dict[Pair, list[tuple[int, int]]] = collections.defaultdict(list)
        lexicon = Lexicon(tables.values(), self._passages)
        with lmkit.progress_bar("Finding mentions", len(tables)) as advance:
            for table in tables.values():
                near = lexicon.near(table)
                self._add_table(table, lexicon, near)
                for link in (link for link in table.passages if link not in self._links):
                    self._add_passage(link, lexicon.within(link, self._passages[link], near))
                advance(1)
        self._held_out = {link for link in self._passages if is_held_out(link, valid_share, seed)}
        self._seen_in_training = self._repeated_in_training()

    def records(self, split: str) -> Iterator[tuple[str, Record]]:
        """Yield (place in the input, pretraining record) for a split. Training records use no validation passage."""
        made = set()
        for sentence in (each for each in self._sentences if (each.link in self._held_out) == (split == "valid")):
            if not 2 <= len(sentence.links) <= MOST_ENTITIES:
                few = len(sentence.links) < 2
                self.skipped.add("sentences with fewer than two entities" if few else "sentences that are long lists")
            elif sentence.text in made:
                self.skipped.add("sentences that repeat an earlier query")
            elif split == "valid" and sentence.text in self._seen_in_training:
                self.skipped.add("held-out sentences that the training text has too")
            elif record := self._record(sentence, split):
                made.add(sentence.text)
                yield f"{sentence.link}, character {sentence.start}", record
            else:
                self.skipped.add("sentences whose pairs have no evidence, or are too common")

    def _add_table(self, table: LinkedTable, lexicon: Lexicon, near: Names) -> None:
        rows: list[dict[str, list[Any]]] = [{} for _ in table.rows]
        everywhere: dict[str, list[Any]] = collections.defaultdict(list)
        for number, row in enumerate(table.rows[1:], 1):
            for column, cell in enumerate(row):
                whole = lexicon.entity_of(cell)
                found = near.find(cell.text) if not whole or len(cell.text) > 40 else {}
                if whole and whole not in found:
                    found = {whole: [(0, len(cell.text))]}
                for entity, spans in found.items():
                    rows[number].setdefault(entity, []).extend([[number, column], list(span)] for span in spans)
            for entity, places in rows[number].items():
                everywhere[entity] += places
            for pair in _pairs(rows[number]):
                self._rows_of[pair].append((len(self._tables), number))
        texts = table.texts
        ranks, inverse = table_ranks(texts)
        index = [[[row, column] for column in range(len(texts[0]))] for row in range(len(texts))]
        fields: Record = {"tid": table.name, "text": texts, "index": index, "all_links": dict(everywhere)}
        fields |= {"value_ranks": ranks, "value_inv_ranks": inverse}
        self._tables.append(_MarkedTable(fields, rows, "\n".join(itertools.chain(*texts))))

    def _add_passage(self, link: str, names: Names) -> None:
        passage, end = self._passages[link], 0
        self._links[link] = collections.defaultdict(list)
        for text in filter(None, map(str.strip, sentencex.segment("en", passage))):
            start = passage.index(text, end)
            end = start + len(text)
            sentence = Sentence(link, start, end, text, names.find(text))
            self._sentences.append(sentence)
            for entity, spans in sentence.links.items():
                self._links[link][entity] += [(start + first, start + last) for first, last in spans]
            for pair in _pairs(sentence.links):
                self._sentences_of[pair].append(sentence)

    def _repeated_in_training(self) -> set[str]:
        """Return the held-out sentences that also occur in a table or in a training passage."""
        texts = [text for link, text in self._passages.items() if link not in self._held_out]
        texts += [table.text for table in self._tables]
        uses = collections.Counter(word for text in texts for word in text.split())
        by_rarest_word = collections.defaultdict(set)
        for sentence in (each for each in self._sentences if each.link in self._held_out and len(each.links) > 1):
            # Only an inner word is sure to have spaces around it wherever the sentence stands.
            by_rarest_word[min(sentence.text.split()[1:-1], key=uses.__getitem__, default="")].add(sentence.text)
        return {
            query
            for text in texts
            for word in by_rarest_word.keys() & {"", *text.split()}
            for query in by_rarest_word[word]
            if query in text
        }

    def _record(self, query: Sentence, split: str) -> Record | None:
        """Return a pretraining record: the sentence, with the tables and passages that share two of its entities.

        Returns None if there are no such tables or passages.
        """
        rng = random.Random(f"{self._seed} {query.link} {query.start}")
        pairs = sorted(_pairs(query.links), key=lambda pair: (query.link not in pair, len(self._sentences_of[pair])))
        by_sentence = [found for pair in pairs if (found := self._sentence_pair(query, pair, split, rng))]
        by_table: dict[int, dict[Pair, list[int]]] = collections.defaultdict(dict)
        for pair in (pair for pair in pairs if len(self._rows_of.get(pair, ())) <= COMMON):
            for table, row in self._rows_of.get(pair, ()):
                if query.text not in self._tables[table].text:
                    by_table[table].setdefault(pair, []).append(row)
        if not by_sentence and not by_table:
            return None
        tables = self._some(list(by_table), MOST_EVIDENCES, rng)
        return {
            "s1_text": query.text,
            "s1_all_links": query.links,
            "sentence_pairs": self._some(by_sentence, MOST_PAIRS, None),
            "table_pairs": [self._table_pairs(query, self._tables[table], by_table[table]) for table in tables],
        }

    def _sentence_pair(self, query: Sentence, pair: Pair, split: str, rng: random.Random) -> Record | None:
        """Return other passages in which a sentence mentions both entities in `pair`, or None if there are none.

        The result is one item of the list `sentence_pairs` in ReasonBERT's record format.
        """
        others = self._sentences_of[pair] if len(self._sentences_of[pair]) <= COMMON else []
        evidence: dict[str, Sentence] = {}
        for other in others:
            is_allowed = split == "valid" or other.link not in self._held_out
            # A pair with a plain value may occur by chance, unless its other entity is the subject of either passage.
            is_related = query.link in pair or other.link in pair or not any(e.startswith(VALUE) for e in pair)
            if is_allowed and is_related and query.text not in self._passages[other.link]:
                evidence.setdefault(other.link, other)
        s2s = [
            {
                "text": self._passages[other.link],
                "s_loc": [other.start, other.end],
                "pair_locs": [self._links[other.link][entity] for entity in pair],
                "all_links": self._links[other.link],
            }
            for other in self._some(list(evidence.values()), MOST_EVIDENCES, rng)
        ]
        return {"pair": list(pair), "s2s": s2s} if s2s else None

    def _table_pairs(self, query: Sentence, table: _MarkedTable, rows: Mapping[Pair, list[int]]) -> Record:
        pairs = [
            {
                "pair": list(pair),
                "s1_pair_locs": [query.links[entity] for entity in pair],
                "table_pair_locs": {str(row): [table.rows[row][entity] for entity in pair] for row in rows[pair]},
            }
            for pair in self._some(list(rows), MOST_PAIRS, None)
        ]
        return table.fields | {"pairs": pairs}

    def _some(self, items: Sequence[T], most: int, rng: random.Random | None) -> list[T]:
        """Return at most `most` items: a random choice if `rng` is given, and otherwise the first ones."""
        if len(items) > most:
            self.skipped.add("further evidence for queries that have enough", count=len(items) - most)
        return (sorted(items, key=lambda _: rng.random()) if rng else list(items))[:most]


def _pairs(entities: Mapping[str, Any]) -> Iterator[Pair]:
    """Yield each pair of entities in which at least one is a link, or nothing if there are over `MOST_ENTITIES`."""
    pairs = itertools.combinations(sorted(entities) if len(entities) <= MOST_ENTITIES else (), 2)
    return (pair for pair in pairs if not all(entity.startswith(VALUE) for entity in pair))
