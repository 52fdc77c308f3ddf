import pytest

import lmkit
from support.tables import PLUGIN

ranks = lmkit.import_user_dir(PLUGIN).ranks


@pytest.mark.parametrize(
    "rising",
    [
        "\u22123 | -0.5 | 0 | .75 | 9 | 10 | 1,234 | 12 , 345 | 1 000 000",
        "0,5 | 1,25 | 12,5 | 1.234,5",
        "$ 900 | $ 32.5k | $ 2 million | US $ 164.2m | € 1.8 billion",
        "1st | 2nd | T3 | =5 | # 10 | No . 11 | 21st ( tie )",
        "9.5 % | 12 % [ 3 ] | c. 40 %",
        "58.3 | 1:02.45 | 1:23 | 1:02:03",
        "9:30 am | 12:00 pm | 1:15 p.m .",
        "5 ft 9 in | 5 ft 11 in | 6 ft 0 in",
        "44 BC | 14 | 1998 | 2006\u201307 | 2008 ( Appt . )",
        "1947 | January 1948 | 3 Feb 1948 | June 22 , 1948 | 1948-06-23 | Sunday , 1st August 1948 | Sept . 3 , 1950",
        "31 January | Feb 2 | 11-12 March",
        "13/01/2001 | 02/03/2001 | 01/12/2001",
        "01/13/2001 | 02/03/2001 | 12/01/2001",
        "5.3.99 | 4.4.99 | 1.1.02",
    ],
)
def test_values_rank_as_people_read_them(rising):
    cells = rising.split(" | ")
    assert ranks.column_ranks(cells[::-1]) == list(range(len(cells), 0, -1))


def test_ties_gaps_and_text():
    assert ranks.column_ranks(["7", "", "n/a", "7.0", "\u2013", "2"]) == [2, 0, 0, 2, 0, 1]
    assert ranks.column_ranks(["May Day", "3 Doors Down", "Queen", "Abba"]) == [0, 0, 0, 0]
    forward, inverse = ranks.table_ranks([["2001"], *([str(n)] for n in range(200))])
    assert [forward[n][0] for n in (0, 1, 200)] + [inverse[n][0] for n in (0, 1, 200)] == [0, 1, 128, 0, 128, 1]
