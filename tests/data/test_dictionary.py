import json
import pickle
from pathlib import Path

import pytest
import torch

from lmkit import Dictionary, UserError


def load(content):
    Path("dict.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dictionary.load(Path("dict.txt"))


@pytest.mark.parametrize(
    "content", ["a 2\r\né 1\r\n", "\ufeffa 2\né 1", "a 2 \né 1\n\n", "a 2\né 1\n".encode("utf-16")]
)
def test_files_as_people_save_them(content):
    assert load(content).to_text() == "a 2\né 1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a 1\nb 1\na 1\n", "line 3: 'a' is a duplicate"),
        ("a 1\n\nb 1\n", "line 2.*blank"),
        ('{"a": 0, "b": 1}\n', "line 1.*JSON"),
        ("<unk>\t0\n▁the\t-3.2\n", "line 1.*SentencePiece"),
        ("[PAD]\n[UNK]\n", "line 1.*WordPiece"),
        ("a\t5\n", "line 1.*tab"),
        ("     12 the\n", "line 1.*count comes first"),
        ("", "empty"),
    ],
)
def test_another_format_is_named(content, message):
    with pytest.raises(UserError, match=f"dict.txt.*{message}"):
        load(content)


def test_overwrite_adds_a_row_and_survives_saving():
    text = "<unk> 5 #fairseq:overwrite\na 1\n"
    dictionary = load(text)
    assert (dictionary.special("unk"), dictionary.index("<unk>"), len(dictionary)) == (3, 4, 6)
    assert dictionary.to_text() == text


@pytest.mark.parametrize(("role", "index"), [("bos", 0), ("pad", 1), ("eos", 2), ("unk", 3), ("mask", 4)])
def test_a_special_id_is_a_number_and_can_be_called_as_in_fairseq(role, index):
    dictionary = Dictionary()
    dictionary.add_special("mask", "<mask>")
    special = getattr(dictionary, role)
    assert (special, special(), type(special())) == (index, index, int)
    assert torch.zeros(2).long().masked_fill(torch.tensor([True, True]), special).eq(special).all()
    assert pickle.loads(pickle.dumps(special)) == json.loads(json.dumps(special)) == index


def test_a_missing_special_token_says_how_to_add_it():
    dictionary = Dictionary(["a", "b"], {"eos": 1})
    with pytest.raises(UserError, match=r'add_special\("bos", "<bos>"\)'):
        dictionary.bos()
    dictionary.add_special("bos", "<bos>")
    assert (dictionary.bos, dictionary.pad()) == (2, 0)
