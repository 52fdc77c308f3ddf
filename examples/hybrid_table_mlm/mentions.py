"""Finding the entities in text without links, by matching the titles of links and the texts of table cells."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

from .linked_tables import Cell, LinkedTable, title_of

Name = tuple[str, ...]  # a name as its words, so that spaces around punctuation do not matter
Links = dict[str, list[tuple[int, int]]]  # each entity's [start, end) in characters

VALUE = "text:"  # the prefix of an entity that is a cell's text, and not a link
_WORD = re.compile(r"\d+(?:[.,]\d+)+|\w+|[^\w\s]")
_MOST_WORDS = 10


def name_of(text: str) -> Name:
    """Return the words and punctuation marks of a text."""
    return tuple(_WORD.findall(text))


class Names:
    """Finds known names in a text. The longest name at each place wins, and case must match.

    Args:
        entities: Maps each name to its entity.
        wider: More names to find. Where both have a name, `entities` decides what it means.
    """

    def __init__(self, entities: Mapping[Name, str], wider: "Names | None" = None) -> None:
        self._entities: list[Mapping[Name, str]] = [entities, *(wider._entities if wider else ())]
        self._longest: list[dict[str, int]] = [{}, *(wider._longest if wider else ())]
        for name in entities:
            self._longest[0][name[0]] = max(self._longest[0].get(name[0], 0), len(name))

    def _longest_at(self, words: Name, place: int) -> tuple[int, str]:
        """Return the end of the longest name that starts at `place`, and its entity, or "" if there is none."""
        best = (place, "")
        for entities, longest in zip(self._entities, self._longest, strict=True):
            for end in range(min(place + longest.get(words[place], 0), len(words)), best[0], -1):
                if words[place:end] in entities:
                    best = (end, entities[words[place:end]])
                    break
        return best

    def find(self, text: str) -> Links:
        """Return the character spans of each entity's mentions in the text."""
        matches = list(_WORD.finditer(text))
        words = tuple(match[0] for match in matches)
        first_words = set().union(*(longest.keys() & words for longest in self._longest))
        found: Links = {}
        previous_end = 0
        for place, word in enumerate(words):
            if word not in first_words or place < previous_end:
                continue
            end, entity = self._longest_at(words, place)
            if entity and not _inside_longer_name(words, place, end):
                found.setdefault(entity, []).append((matches[place].start(), matches[end - 1].end()))
                previous_end = end
        return found


def _inside_longer_name(words: Name, first: int, end: int) -> bool:
    """Return whether a one-word match is part of a longer capitalized name, as "York" is of "New York"."""
    before = first > 1 and words[first - 1].istitle() and words[first - 2] not in ".!?" and words[first].istitle()
    after = end < len(words) and words[end].istitle() and words[end - 1].istitle()
    return end - first == 1 and (before or after)


class Lexicon:
    """Maps names to entities (link targets and cell values), with extra names for each table and each passage."""

    def __init__(self, tables: Iterable[LinkedTable], passages: Mapping[str, str]) -> None:
        self._uses = collections.Counter(word for text in passages.values() for word in text.split())
        cells = {cell for table in tables for row in table.rows for cell in row}
        titles = sorted((name_of(title_of(link)), link) for cell in cells for link in cell.links)
        self._titles = {name: link for name, link in titles if self._is_distinctive(name)}
        values = (name_of(cell.text) for cell in cells if not cell.links and re.search(r"\d\d", cell.text))
        numbers = {name: VALUE + " ".join(name) for name in values if self._is_distinctive(name)}
        self._everywhere = Names(numbers | self._titles)

    def entity_of(self, cell: Cell) -> str | None:
        """Return the entity that a whole table cell names, as a link or as "text:" and its words, or None."""
        name = name_of(cell.text)
        if cell.links:
            return cell.links[0] if len(cell.links) == 1 and name else None
        return self._titles.get(name, VALUE + " ".join(name)) if self._is_distinctive(name) else None

    def near(self, table: LinkedTable) -> Names:
        """Return a matcher of the entity names to look for in a table and in the passages that it links to.

        It has the names with only one meaning in this table, and the link titles and numeric values of all tables.
        """
        meanings = collections.defaultdict(set)
        for cell in (cell for row in table.rows[1:] for cell in row):
            for name, entity in self._names_in(cell):
                meanings[name].add(entity)
        unambiguous = {name: min(found) for name, found in meanings.items() if len(found) == 1}
        return Names(
            {name: entity for name, entity in unambiguous.items() if self._is_distinctive(name)}, self._everywhere
        )

    def within(self, link: str, passage: str, near: Names) -> Names:
        """Return a matcher of the entity names to look for in one passage, which is the article of `link`.

        It has the names of `near`, the article's title without qualifiers, and for a person the full name and surname.
        """
        short, own = _short_title(link), {}
        if self._is_distinctive(short):
            own[short] = link
        opening = re.match(r"([^(]{3,60}) \(.{0,80}?\b(?:born|\d{4} ?[-\u2013])", passage)
        if opening and 2 <= len(short) <= 3 and short[-1].istitle() and name_of(opening[1])[-1:] == short[-1:]:
            own |= {name_of(opening[1]): link, short[-1:]: link}
        return Names(own, near)

    def _names_in(self, cell: Cell) -> Iterator[tuple[Name, str]]:
        entity, name = self.entity_of(cell), name_of(cell.text)
        # A year that links to a season is, in a sentence, still a year.
        if entity and (not cell.links or any(word.isalpha() for word in name)):
            yield name, entity
        yield from ((_short_title(link), link) for link in cell.links)

    def _is_distinctive(self, name: Name) -> bool:
        """Return whether a name is unlikely to occur by chance: it has a capital or a digit, and is no common word."""
        text = "".join(name)
        if not 0 < len(name) <= _MOST_WORDS or len(text) < 3 or not (text.lower() != text or re.search(r"\d", text)):
            return False
        return len(name) > 1 or self._uses[text.lower()] <= self._uses[text]  # not "The" or "Winner"


def _short_title(link: str) -> Name:
    """Return a link's title without a qualifier such as "(politician)" or ", Ohio"."""
    return name_of(re.split(r" \(|, ", title_of(link))[0])
