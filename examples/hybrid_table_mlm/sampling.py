"""Making a pretraining sample from a record, by drawing its evidence, its hidden entities and its masks."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import lmkit

from .evidence import COLUMN, ROW, SEGMENT, TYPES, Evidence, EvidenceStore, flatten

T = TypeVar("T")
Span = tuple[int, int]  # [first, end) tokens

SPECIAL_TOKENS = 4  # [CLS], and a [SEP] after the query and after each of two evidences


class Budget(NamedTuple):
    """The size limits of a pretraining sample: tokens per query sentence, table or passage, and cell; and columns."""

    query: int
    evidence: int  # for each of two evidences; a single one may have twice as many
    cell: int
    columns: int


@dataclasses.dataclass
class _Shown:
    """The part of a table or passage that a sample contains."""

    evidence: Evidence
    places: np.ndarray  # the positions of the shown tokens in the whole evidence, ascending
    types: np.ndarray  # [tokens, TYPES]
    maskable: int  # how many of the first tokens may be masked: a passage, or a table's header
    hidden: int | None  # the hidden entity that is to be found in this evidence
    answer: Span  # that entity's main mention, in the whole evidence

    def locate(self, span: Sequence[int]) -> Span | None:
        """Convert a token span of the whole table or passage to one of this excerpt, or to None if it is cut."""
        first, last = self.places.searchsorted((span[0], span[1] - 1)).tolist()
        is_whole = (
            last < len(self.places) and self.places[last] == span[1] - 1 and last - first == span[1] - 1 - span[0]
        )
        return (first, last + 1) if is_whole and self.places[first] == span[0] else None

    def mentions_of(self, entity: int) -> list[Span]:
        """Return the token spans of the entity's mentions that are whole in this excerpt of a table or passage."""
        mentions = self.evidence.mentions
        spans = mentions[mentions[:, 0] == entity, 1:].tolist()
        return [found for span in spans if span[1] and (found := self.locate(span))]

    def protected(self) -> np.ndarray:
        """Return True for each token of this excerpt that masked LM must leave alone: entities and a table's body."""
        marked = np.zeros(len(self.evidence.tokens), bool)
        limit = self.places[self.maskable - 1] if self.maskable else -1
        for _, first, end in self.evidence.mentions[self.evidence.mentions[:, 1] <= limit].tolist():
            marked[first:end] = True
        marked = marked[self.places]
        marked[self.maskable :] = True
        return marked


class _Draws:
    """Random choices for one sample, from numbers that are drawn all at once for speed."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self._numbers = rng, rng.random(16).tolist()  # more than a sample needs

    def below(self, count: int) -> int:
        return int(self._numbers.pop() * count)

    def one_of(self, items: Sequence[T]) -> T:
        return items[self.below(len(items))]


class _Query:
    """A sample's query sentence: its tokens, its entity mentions, and the entities to replace by `[QUESTION]`."""

    def __init__(self, tokens: list[int], mentions: list[list[int]]) -> None:
        self.tokens, self.mentions = tokens, mentions
        self.hidden: list[int] = []
        self._taken: set[int] = set()

    def can_hide(self, entity: int) -> bool:
        """Return whether the entity can be masked with `[QUESTION]`: its mentions overlap none that are masked."""
        return not self._taken or self._taken.isdisjoint(self._places(entity))

    def hide(self, entity: int) -> None:
        self.hidden.append(entity)
        self._taken.update(self._places(entity))

    def _places(self, entity: int) -> list[int]:
        return [place for each, first, end in self.mentions if each == entity for place in range(first, end)]

    def with_questions(self, question_id: int, longest: int) -> tuple[list[int], list[bool], dict[int, int]]:
        """Return the query sentence with `[QUESTION]` in place of each hidden entity, cut to `longest` tokens.

        The result is the tokens, a flag for each that must not be masked, and each hidden entity's first position.
        """
        tokens = list(self.tokens)
        owners = [0] * len(tokens)  # the entity's id at a hidden mention, 1 in any other mention, and 0 elsewhere
        for _, first, end in self.mentions:
            owners[first:end] = [1] * (end - first)
        for entity, first, end in reversed(self.mentions):
            if entity in self.hidden:
                tokens[first:end], owners[first:end] = [question_id], [entity]
        if len(tokens) > longest:
            firsts = [(owners.index(entity), owners.index(entity) + 1) for entity in self.hidden]
            start = _window(firsts or [(0, 1)], len(tokens), longest, 0.5)
            tokens, owners = tokens[start : start + longest], owners[start : start + longest]
        return tokens, list(map(bool, owners)), {each: owners.index(each) for each in self.hidden if each in owners}


def _window(wanted: Iterable[Sequence[int]], length: int, room: int, slack: float) -> int:
    """Return the start of a window of `room` tokens that holds as many of the `wanted` spans as fit.

    Earlier spans have priority. `slack` is the share of the spare room that comes before the spans.
    """
    first, end = length, 0
    for span in wanted:
        if max(end, span[1]) - min(first, span[0]) <= room:
            first, end = min(first, span[0]), max(end, span[1])
    first, end = (first, end) if first < end else (0, 0)
    return max(min(first - int((room - (end - first)) * slack), length - room), 0)


class HybridExamples(lmkit.Dataset):
    """ReasonBERT's pretraining samples, `[CLS] query [SEP] table [SEP] passage [SEP]`.

    The query is a sentence in which `[QUESTION]` tokens hide entities. The model must find these in the evidence, which
    is the one or two tables or passages after it.

    Besides `src_tokens` and the masked `target`, an item has:

    - `src_types`, [length, 7]: TAPAS's type ids.
    - `parts`, [length]: 1 or 2 for the tokens of the first or the second evidence, and otherwise 0.
    - `questions`, [questions, 2]: the position of each `[QUESTION]` token, and the entity that it hides.
    - `answers`, [mentions, 4]: the question's number from 1, the mention's first and last position, and 1 if it is
      the main mention, which is always a target. The position 0 means "no answer".
    """

    def __init__(
        self, folder: lmkit.DataFolder, split: str, dictionary: lmkit.Dictionary, masker: lmkit.Masker, budget: Budget
    ) -> None:
        self._queries, self._records = folder.open(split, len(dictionary)), folder.open(f"{split}.record")
        self._sizes, self._evidence = folder.open(f"{split}.size"), EvidenceStore(folder, split, len(dictionary))
        self._masker, self._budget, self.pad = masker, budget, dictionary.pad
        self._opening, self._closing, self._question_id = (
            dictionary.special(role) for role in ("bos", "eos", "question")
        )

    def __len__(self) -> int:
        return len(self._queries)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        table, passage, pairs = np.array([self._sizes[index] for index in indices.tolist()]).T
        evidence = np.minimum(table + passage * np.where(table == 0, pairs.clip(1, 2), 1), 2 * self._budget.evidence)
        return np.minimum(self._queries.sizes[indices], self._budget.query) + evidence + SPECIAL_TOKENS

    def max_size(self) -> int:
        return self._budget.query + 2 * self._budget.evidence + SPECIAL_TOKENS

    def item(self, index: int, rng: np.random.Generator) -> Mapping[str, Any]:
        mentions, tables, sentence_pairs = json.loads(self._records.text(index))
        query, draws = _Query(self._queries[index].tolist(), mentions), _Draws(rng)
        shown = self._draw_evidence(query, tables, sentence_pairs, draws)
        known = {entity for part in shown for entity in part.evidence.mentions[:, 0].tolist()}
        # An entity that the evidence lacks makes a question without an answer.
        entities = dict.fromkeys(entity for entity, _, _ in mentions)
        if absent := [entity for entity in entities if entity not in known and query.can_hide(entity)]:
            query.hide(draws.one_of(absent))
        return self._assemble(query, shown, int(rng.integers(2**63)))

    def _draw_evidence(self, query: _Query, tables: list[Any], pairs: list[Any], draws: _Draws) -> list[_Shown]:
        """Return excerpts of one or two random tables or passages that share two entities with the query sentence.

        For each, one of the two entities is hidden in `query`, for the model to find in the excerpt.
        """
        if tables:
            number, table_pairs = draws.one_of(tables)
            *pair, rows = draws.one_of(table_pairs)
        else:
            *pair, passages = draws.one_of(pairs)
        others = [other for other in pairs if set(other[:2]) != set(pair)]
        room = self._budget.evidence * (1 if others else 2)
        if tables:
            shown = [self._table(self._evidence[number], pair, draws.one_of(rows), room, query, draws)]
        else:
            shown = [self._passage(draws.one_of(passages), pair, room, query, draws)]
        if others:
            *pair, passages = draws.one_of(others)
            shown.append(self._passage(draws.one_of(passages), pair, room, query, draws))
            if tables:
                _link_to_cell(shown[1], shown[0], pair)
        return shown

    def _choose_hidden(
        self, evidence: Evidence, pair: list[int], within: Span, longest: int, query: _Query, draws: _Draws
    ) -> tuple[int | None, list[Span]]:
        """Choose which of the two entities in `pair` becomes a `[QUESTION]` token in the query sentence.

        Returns that entity, or None if neither can be hidden, and a token span in `evidence` for each entity, the
        hidden one's first. Mentions inside `within` are preferred. The hidden one has at most `longest` tokens.
        """
        mentions, hidden = evidence.mentions, None
        spans: list[Span] = []
        shuffled = pair[::-1] if draws.below(2) else pair
        for entity in shuffled:
            own = [(first, end) for first, end in mentions[mentions[:, 0] == entity, 1:].tolist() if end]
            own = [span for span in own if within[0] <= span[0] < within[1]] or own
            fitting = [span for span in own if span[1] - span[0] <= longest]
            if hidden is None and fitting and query.can_hide(entity):
                hidden, spans = entity, [fitting[0], *spans]
                query.hide(entity)
            else:
                spans.append(own[0])
        return hidden, spans

    def _passage(self, located: list[int], pair: list[int], room: int, query: _Query, draws: _Draws) -> _Shown:
        """Return at most `room` tokens of a passage, around the sentence that mentions both entities in `pair`.

        `located` is the passage's number and that sentence's [first, end) tokens. One entity is hidden in `query`.
        """
        evidence, sentence = self._evidence[located[0]], (located[1], located[2])
        hidden, spans = self._choose_hidden(evidence, pair, sentence, room, query, draws)
        start = _window([*spans, sentence], len(evidence.tokens), room, draws.below(1001) / 1000)
        places = np.arange(start, min(start + room, len(evidence.tokens)))
        types = np.zeros((len(places), TYPES), np.int64)
        types[:, SEGMENT] = 1
        return _Shown(evidence, places, types, len(places), hidden, spans[0])

    def _table(self, evidence: Evidence, pair: list[int], row: int, room: int, query: _Query, draws: _Draws) -> _Shown:
        """Return at most `room` tokens of a table: its header, `row` and random other rows, in some of its columns.

        `row` mentions both entities in `pair`. One of them is hidden in `query`.
        """
        cells = evidence.cells
        height, width, _ = cells.shape
        count = min(self._budget.columns, width)
        longest = min(self._budget.cell, room // (2 * count))  # so the header and the matching row always fit
        starts, ends = cells[row, :, 0].tolist(), cells[row, :, 1]
        hidden, spans = self._choose_hidden(evidence, pair, (starts[0], ends[-1]), longest, query, draws)
        in_row = [span for span in spans if starts[0] <= span[0] < ends[-1]]
        pair_columns = ends.searchsorted([span[0] for span in in_row], "right").tolist()
        columns = sorted(list(dict.fromkeys([*pair_columns, 0, *draws.rng.permutation(width).tolist()]))[:count])
        cells = cells[:, columns]
        lengths = np.minimum(cells[..., 1] - cells[..., 0], longest)
        priorities = draws.rng.random((height,))
        priorities[0] = priorities[row] = -1  # the header and the matching row come first
        order = priorities.argsort()
        rows = order[: lengths.sum(1)[order].cumsum().searchsorted(room, "right")]
        rows.sort()
        for column in set(pair_columns):  # a long cell is cut around its mention
            wanted = [(first - starts[column], end - starts[column]) for first, end in in_row]
            wanted = [span for span, at in zip(wanted, pair_columns, strict=True) if at == column]
            cells[row, columns.index(column), 0] += _window(wanted, ends[column] - starts[column], longest, 1.0)
        cells, kept = cells[rows].reshape(-1, 2 + TYPES), lengths[rows].ravel()
        places, types = flatten(cells[:, 0], kept), cells[:, 2:].repeat(kept, axis=0)
        return _Shown(evidence, places, types, int(lengths[0].sum()), hidden, spans[0])

    def _assemble(self, query: _Query, shown: list[_Shown], key: int) -> dict[str, np.ndarray]:
        """Join the query sentence and the excerpts in `shown` into one sample. `key` seeds its masked-LM masking."""
        words, marked, question_places = query.with_questions(self._question_id, self._budget.query)
        starts = [len(words) + 2]
        for part in shown:
            starts.append(starts[-1] + len(part.places) + 1)
        tokens, protected = np.full(starts[-1], self._closing), np.ones(starts[-1], bool)
        types, parts = np.zeros((starts[-1], TYPES), np.int64), np.zeros(starts[-1], np.int64)
        tokens[: starts[0] - 1], protected[1 : starts[0] - 1] = [self._opening, *words], marked
        types[starts[0] :, SEGMENT] = 1
        for number, (part, start) in enumerate(zip(shown, starts, strict=False), 1):
            at = slice(start, start + len(part.places))
            tokens[at], types[at], parts[at] = part.evidence.tokens[part.places], part.types, number
            protected[at] = part.protected()
        answers = []
        for number, entity in enumerate(question_places, 1):
            found = []
            for part, start in zip(shown, starts, strict=False):
                for first, end in part.mentions_of(entity):
                    is_main = part.hidden == entity and (first, end) == part.locate(part.answer)
                    found.append((number, start + first, start + end - 1, is_main))
            answers += found or [(number, 0, 0, True)]
        source, target = self._masker(tokens, key, protected)
        questions = [(1 + place, entity) for entity, place in question_places.items()]
        return {
            "src_tokens": source,
            "src_types": types,
            "target": target,
            "parts": parts,
            "questions": np.array(questions, np.int64).reshape(-1, 2),
            "answers": np.array(answers, np.int64).reshape(-1, 4),
        }


def _link_to_cell(passage: _Shown, table: _Shown, pair: list[int]) -> None:
    """Set the passage's row and column type ids to those of a table cell that mentions an entity in `pair`.

    A cell in the same row as the table's answer is preferred.
    """
    places = [first for entity in pair for first, _ in table.mentions_of(entity)]
    if places:
        row = table.types[min(int(table.places.searchsorted(table.answer[0])), len(table.places) - 1), ROW]
        cell = table.types[min(places, key=lambda place: table.types[place, ROW] != row)]
        passage.types[:, COLUMN], passage.types[:, ROW] = cell[COLUMN], cell[ROW]
