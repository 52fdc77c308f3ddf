"""Made-up tables with linked passages and questions, in HybridQA's layout."""

import json
import random
from pathlib import Path

from support import ROOT

PLUGIN = ROOT / "examples/hybrid_table_mlm"
_SYLLABLES = ["ba", "do", "ki", "lu", "me", "no", "ra", "zé"]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def linked_tables(seed=0, count=6, odd=False):
    """With `odd`: long and empty cells, ragged rows, many columns and rows, and long sentences."""
    rng = random.Random(seed)

    def names(number, words):
        made = {" ".join("".join(rng.choices(_SYLLABLES, k=3)).title() for _ in range(words)) for _ in range(number)}
        return sorted(made)

    def filler(most):
        return " ".join(
            rng.choices(["and", "so", "on", "it", "went", "\U0001f600"], k=rng.randint(1, most if odd else 1))
        )

    def cell(name):
        return [name, [f"/wiki/{name.replace(' ', '_')}"]]

    towns, clubs, tables, passages, questions = names(8, 1), names(6, 2), [], [], []
    for number in range(count):
        rows, texts = [], {}
        for person in names(rng.choice([3, 140]) if odd and not number else rng.randint(3, 7), 2):
            town, club, year = rng.choice(towns), rng.choice(clubs), str(rng.randint(1950, 1990))
            notes = [
                [rng.choice(["", f"{filler(40)} {town} {filler(40)}"]), []] for _ in range(rng.randint(0, 4 * odd))
            ]
            rows.append([cell(person), cell(town), [year, []], cell(club), *notes])
            texts[cell(person)[1][0]] = (
                f"{person} was born in {town} in {year} . Then {filler(150)} {person} played for {club} {filler(60)} "
                f"near {rng.choice(towns)} , and {person} liked {rng.choice(['tea', 'figs', 'jam'])} ."
            )
            texts[cell(town)[1][0]] = f"{town} is a town . The club {clubs[towns.index(town) % 6]} is from {town} ."
            node = [town, [len(rows) - 1, 1], cell(town)[1][0], "table"]
            asked = {"question": f"Where was {person} born ?", "answer-text": town, "answer-node": [node]}
            questions.append({"question_id": f"q{len(questions)}", "table_id": f"t{number}", **asked})
        liked = texts[rows[0][0][1][0]].split()[-2]
        node = [rows[0][0][0], [0, 0], rows[0][0][1][0], "passage"]
        asked = {"question": f"What did {rows[0][0][0]} like ?", "answer-text": liked, "answer-node": [node]}
        questions.append({"question_id": f"q{len(questions)}", "table_id": f"t{number}", **asked})
        header = [[name, []] for name in ("Name", "Town", "Born", "Club")]
        tables.append({"uid": f"t{number}", "header": header, "data": rows})
        passages.append({"table_id": f"t{number}", "passages": texts})
    return tables, passages, questions


def table_files(folder=".", **how):
    """Writes them, and gives the flags that name the tables and the passages."""
    for name, records in zip(("tables", "passages", "questions"), linked_tables(**how), strict=True):
        write_lines(Path(folder, f"{name}.jsonl"), records)
    return f"--tables {folder}/tables.jsonl --passages {folder}/passages.jsonl"
