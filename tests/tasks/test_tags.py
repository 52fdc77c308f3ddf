"""Tagging schemes and their metrics, beside seqeval."""

import random

import pytest

from lmkit.tasks.token_classification import tags


@pytest.mark.parametrize("letters", ["BI", "BIES", "BILU"])
def test_any_sequence_of_tags_scores_as_in_seqeval(letters):
    metrics = pytest.importorskip("seqeval.metrics.sequence_labeling")
    rng = random.Random(0)
    tagset = ["O", "O", *(f"{letter}-{label}" for letter in letters for label in ("PER", "creative-work"))]
    golds = [rng.choices(tagset, k=rng.randrange(9)) for _ in range(1000)]
    guesses = [[tag if rng.random() < 0.8 else rng.choice(tagset) for tag in gold] for gold in golds]

    def in_bioes(sentences):  # seqeval reads BILOU only in its strict mode, which is not conlleval's
        return [[{"L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:] for tag in each] for each in sentences]

    for ours, theirs in zip(golds, in_bioes(golds), strict=True):
        assert [(label, first, end - 1) for label, first, end in tags.entities_of(ours)] == metrics.get_entities(theirs)
    found = tags.entity_metrics(golds, guesses) | {"accuracy": tags.accuracy(golds, guesses)}
    for name, value in found.items():
        assert value == pytest.approx(100 * getattr(metrics, f"{name}_score")(in_bioes(golds), in_bioes(guesses)))
    assert 50 < found["f1"] < 90


@pytest.mark.parametrize(
    ("tagset", "expected"),
    [
        ("O B-PER I-PER", True),
        ("B I O", True),
        ("B M E S", True),
        ("O B_PER I_PER [PAD]", True),
        ("NOUN VERB INTJ SYM", False),
        ("N O V S L M A R P E U D G", False),  # the parts of speech of tweets
        ("O COMMA PERIOD", False),
    ],
)
def test_which_tags_mark_entities(tagset, expected):
    assert tags.marks_entities(tagset.split()) == expected


def test_tags_are_spelled_as_the_model_spells_them():
    data = ["O", "S-per", "B-per", "E-per", "I-loc", "B-new"]
    assert tags.as_in(["O", "B-PER", "I-PER", "B-LOC"], data) == ["O", "B-PER", "B-PER", "I-PER", "I-LOC", "B-new"]
    assert tags.as_in(["O", "U-PER", "L-PER"], data[:4]) == ["O", "U-PER", "B-PER", "L-PER"]
    assert tags.as_in(["NOUN", "VERB"], ["noun", "X"]) == ["NOUN", "X"]
