"""Drawing a sample as readable text for `lmkit-inspect`: the query, the table, the passages and the answers."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

import lmkit

from .evidence import COLUMN, ROW


def show(
    tokenizer: lmkit.Tokenizer,
    tokens: np.ndarray,
    types: np.ndarray,
    names: Mapping[int, str],
    answers: Sequence[tuple[str, int, int]],
) -> str:
    """Return a sample as text, with its table as a grid and brackets around the answers.

    Args:
        tokenizer: Decodes the tokens.
        tokens: The sample's token ids, [length].
        types: Their type ids, [length, 7].
        names: Texts to show instead of single tokens, by position.
        answers: For each answer, a label and its first and last position.
    """
    tokens = tokens.tolist()
    opening = {first: f"⟦{label}" for label, first, _ in answers}
    closing = {last for *_, last in answers}

    def text(places: Sequence[int]) -> str:
        words: list[str] = []
        run: list[int] = []
        for place in places:
            if place in opening or place in names:
                words += [tokenizer.decode(run), opening.get(place, ""), names.get(place, "")]
                run = []
            if place not in names:
                run.append(tokens[place])
            if place in closing:
                words += [tokenizer.decode(run), "⟧"]
                run = []
        return " ".join(" ".join([*words, tokenizer.decode(run)]).split())

    separator = tokenizer.dictionary.special("eos")
    runs = itertools.groupby(range(1, len(tokens)), lambda place: tokens[place] == separator)
    query, *evidence = [list(places) for is_separator, places in runs if not is_separator]
    lines = [f"\nquery: {text(query)}"]
    for places in evidence:
        by_cell = itertools.groupby(places, lambda place: (int(types[place, ROW]), int(types[place, COLUMN])))
        cells = [(cell, text(list(cell_places))) for cell, cell_places in by_cell]
        if len(cells) > 1:
            lines += _grid(cells)
        else:
            (row, column), passage = cells[0]
            lines.append(f"passage{f' of row {row}, column {column}' if column else ''}: {passage}")
    return "\n".join(lines)


def _grid(cells: Sequence[tuple[tuple[int, int], str]]) -> list[str]:
    """Return the lines of a Markdown table of ((row, column), text) cells."""
    columns = sorted({column for (_, column), _ in cells})
    rows = []
    for number, row_cells in itertools.groupby(cells, lambda cell: cell[0][0]):
        texts = {column: text for (_, column), text in row_cells}
        rows.append([str(number or ""), *(texts.get(column, "") for column in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return [lines[0], f"|{'|'.join('-' * (width + 2) for width in widths)}|", *lines[1:]]
