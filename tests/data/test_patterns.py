import pytest

from lmkit.data.readers.patterns import expand_braces
from lmkit.errors import UserError


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s{08..10}.tar", "s08.tar s09.tar s10.tar"),
        ("{9..11}", "9 10 11"),
        ("{2..0}", "2 1 0"),
        ("{a,b}-{0..1}{,x}", "a-0 a-0x a-1 a-1x b-0 b-0x b-1 b-1x"),
        ("a{b}{}{c", "a{b}{}{c"),
        ("x{a..c}", "xa xb xc"),
        ("{0..2000000..1000000}", "0 1000000 2000000"),
        ("a\\{b,c}}", "a\\b} a\\c}"),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, names):
    assert expand_braces(pattern) == names.split()


@pytest.mark.parametrize("pattern", ["{0..999999999999999999}", "{-999999999999..0..2}", "{a,b}" * 40])
def test_too_many_names_are_refused(pattern):
    with pytest.raises(UserError, match="limit of 100,000"):
        expand_braces(pattern)
