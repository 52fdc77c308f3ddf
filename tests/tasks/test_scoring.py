import re
import string

import numpy as np
import pytest

import lmkit
from lmkit.tasks.common.scoring import answer_words


@pytest.mark.parametrize(
    ("guess", "gold", "exact_match", "f1"),
    [
        ("河边的小屋里", "河边的小屋", 0, 90.9),
        ("《红楼梦》。", "红楼梦", 100, 100),
        ("“红楼梦”", "红楼梦", 100, 100),
        ("1999。", "1999", 100, 100),
        ("1999 年", "1999年5月", 0, 66.7),
        ("iPhone手机", "the iphone", 0, 50),
        ("维生素A", "维生素", 0, 85.7),
        ("東京タワーです", "東京・タワー", 0, 83.3),
        ("แมวดำ", "แมว", 0, 75),
        ("서울 특별시", "서울", 0, 66.7),
    ],
)
def test_scripts_without_spaces_are_scored_by_characters(guess, gold, exact_match, f1):
    assert lmkit.answer_scores(guess, [gold]) == pytest.approx((exact_match, f1), abs=0.05)


def test_other_text_is_normalised_as_in_squad():
    rng = np.random.default_rng(0)
    parts = [
        "The",
        "a",
        "an",
        "café",
        "Москва",
        "1,5",
        " ",
        " ",
        "\u3000",
        "\u2013",
        "\u201c",
        "\u2026",
        "\u00bf",
        "'s",
    ]
    for _ in range(300):
        text = "".join(rng.choice(parts, 8))
        plain = "".join(char for char in text.lower() if char not in string.punctuation)
        assert answer_words(text) == re.sub(r"\b(a|an|the)\b", " ", plain).split()
