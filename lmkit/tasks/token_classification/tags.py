"""Tagging schemes such as BIO and BIOES: finding the entities that tags mark, and scoring them as conlleval does."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?")
_IN_BIOES = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES have other letters for the same positions
_UNNAMED = "entity"  # the label of an entity whose tags are a bare B or I


class Entity(NamedTuple):
    """Consecutive words with one label."""

    label: str
    first: int  # the index of the first word
    end: int  # the index after the last word


@functools.lru_cache(4096)
def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's position in its entity (B, I, O, E or S) and the entity's label: ("E", "PER") for L-PER.

    A tag without a prefix counts as being inside an entity of its own name.
    """
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if match := _PREFIXED.fullmatch(tag):
        return _IN_BIOES.get(match[1], match[1]), match[2] or _UNNAMED
    return "I", tag


def without_prefix(tagset: Iterable[str]) -> list[str]:
    """Return the tags that are not O, and have no prefix such as B-."""
    return [tag for tag in tagset if tag != OUTSIDE and not _PREFIXED.fullmatch(tag)]


def marks_entities(tagset: Collection[str]) -> bool:
    """Return whether most of the tags have prefixes such as B-. Parts of speech, for example, have none."""
    return 2 * len(without_prefix(tagset)) < len(set(tagset) - {OUTSIDE})


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """Return the entities that one sentence's tags mark, in BIO, IOB1, BIOES, BILOU or BMES.

    As in conlleval, every sequence is valid: an I that cannot continue an entity starts one.
    """
    entities: list[Entity] = []
    open_label = None  # the label of the entity that the next word may continue
    for index, (position, label) in enumerate(map(split_tag, tags)):
        if position in "IE" and label == open_label:
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif position != OUTSIDE:
            entities.append(Entity(label, index, index + 1))
        open_label = label if position in "BI" else None
    return entities


def entity_metrics(golds: Iterable[Sequence[str]], guesses: Iterable[Sequence[str]]) -> dict[str, float]:
    """Return precision, recall and F1 in percent, given each sentence's gold tags and predicted tags.

    A predicted entity is right if its label, its first word and its last word all are.
    """
    right = wanted = found = 0
    for gold, guess in zip(golds, guesses, strict=True):
        in_gold, in_guess = set(entities_of(gold)), set(entities_of(guess))
        right, wanted, found = right + len(in_gold & in_guess), wanted + len(in_gold), found + len(in_guess)
    return {
        "precision": 100 * right / max(found, 1),
        "recall": 100 * right / max(wanted, 1),
        "f1": 200 * right / max(wanted + found, 1),
    }


def accuracy(golds: Iterable[Sequence[str]], guesses: Iterable[Sequence[str]]) -> float:
    """Return the percentage of words whose predicted tag is the gold one."""
    hits = [gold == guess for gold, guess in zip(itertools.chain(*golds), itertools.chain(*guesses), strict=True)]
    return 100 * sum(hits) / max(len(hits), 1)


def sorted_tags(tagset: Collection[str]) -> list[str]:
    """Sort tags in the usual order: O, and then the tags of one label after another."""
    return sorted(tagset, key=lambda tag: (split_tag(tag)[1], tag))


def renamed(tag: str, new_names: dict[str, str]) -> str:
    """Return a tag under its new name. `new_names` may hold whole tags, or labels: person=PER renames B-person."""
    if tag in new_names:
        return new_names[tag]
    match = _PREFIXED.fullmatch(tag)
    if not match or match[2] not in new_names:
        return tag
    label = new_names[match[2]]
    return OUTSIDE if label == OUTSIDE else tag[:2] + label


def as_in(tagset: Collection[str], tags: Iterable[str]) -> list[str]:
    """Return `tags` as a model with this `tagset` spells them. A tag that the model lacks stays as it is.

    Case does not matter, and neither do the letters of a scheme. For a BIO model, E becomes I, and S becomes B.
    """
    spellings: dict[tuple[str, str], str] = {}
    for tag in tagset:
        position, label = split_tag(tag)
        spellings.setdefault((position, label.casefold()), tag)
    is_bio = marks_entities(tagset) and not any(position in "ES" for position, _ in spellings)
    labels = {label.casefold(): label for _, label in map(split_tag, tagset)}

    def spelled(tag: str) -> str:
        if tag in tagset:
            return tag
        position, label = split_tag(tag)
        if is_bio:
            position = {"E": "I", "S": "B"}.get(position, position)
        if (position, label.casefold()) in spellings:
            return spellings[position, label.casefold()]
        if label.casefold() in labels and label != tag and label:  # it must join the other tags of its entity
            return f"{position}-{labels[label.casefold()]}"
        return tag

    return list(map(spelled, tags))
