"""Reading tagged sentences, and aligning their words with tokens."""

import json
import re
from pathlib import Path

import pytest

from lmkit.data.readers.text import TextFile
from lmkit.data.tokenizers import load_tokenizer
from lmkit.tasks.token_classification.formats import open_sentences
from lmkit.tasks.token_classification.options import TaggedDataConfig
from lmkit.tasks.token_classification.words import encode_words, split_words
from support import SHARED, refusal, run

PREPROCESS = "preprocess --task token_classification --destdir data"
EXPECTED = [(["#tbt", "New", "York"], ["O", "B-LOC", "I-LOC"]), (["#", "Ann"], ["O", "B-PER"])]
PLAIN = "#tbt\tO\nNew\tB-LOC\nYork\tI-LOC\n\n#\tO\nAnn\tB-PER\n"
NUMBERED = '{"id": 7, "tokens": ["#tbt", "New", "York"], "pos_tags": [5, 6, 6], "ner_tags": [0, 1, 2]}\n'
NUMBERED += '{"id": 8, "tokens": ["#", "Ann"], "pos_tags": [5, 6], "ner_tags": [0, 3]}\n'
TABLE = "sentence_id,word,tag\n0,#tbt,O\n0,New,B-LOC\n0,York,I-LOC\n1,#,O\n1,Ann,B-PER\n"
KAGGLE = "Sentence #,Word,POS,Tag\nSentence: 1,#tbt,NN,O\n,New,NNP,B-LOC\n,York,NNP,I-LOC\n"
KAGGLE += "Sentence: 2,#,NN,O\n,Ann,NNP,B-PER\n"
NAMES = "O,B-LOC,I-LOC,B-PER"
CONLLU = """# sent_id = a-1
# text = Don't go
1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tDo\tdo\tAUX\tVB\tMood=Imp\t3\taux\t_\t_
2\tn't\tnot\tPART\tRB\t_\t3\tadvmod\t_\t_
2.1\tyou\tyou\tPRON\tPRP\t_\t_\t_\t_\t_
3\tgo\tgo\tVERB\t_\t_\t0\troot\t_\t_
"""


def read(text, name="file.txt", model_tags=None, **options):
    if text is not None:
        Path(name).write_bytes(text.encode())
    source = open_sentences(TextFile(Path(name)), TaggedDataConfig(**options), model_tags)
    return [(sentence.words, sentence.tags) for sentence in source]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PLAIN, {}),
        ("\n\n" + PLAIN.replace("\n\n", "\n\t\n\n").rstrip(), {}),
        ("\ufeff" + PLAIN.replace("\n", " \r\n"), {}),
        (PLAIN.replace("\t", "   "), {}),
        ("-DOCSTART- -X- -X- O\n\n" + PLAIN.replace("\t", " NN B-NP "), {}),
        ("# id 17\tdomain=en\n" + PLAIN.replace("\t", " _ _ "), {}),
        ("# a note\n" + re.sub(r"(?m)^(?=.)", "1\t", PLAIN), {}),
        ("Tag\tWord\n" + re.sub(r"(.+)\t(.+)", r"\2\t\1", PLAIN), {}),
        (re.sub(r"(.+)\t(.+)", r"x \2 \1 y", PLAIN), {"word_column": "3", "tag_column": "2"}),
        (re.sub(r"(.+)\t(.+)", r"\2\t\1", PLAIN), {}),
        (re.sub(r"(.+)\t(.+)", r"1\t\1\t\2\t-\tann", PLAIN), {}),
        (re.sub(r"(.+)\t(.+)", r'"\1"\t"\2"', PLAIN), {}),
        (re.sub(r"(.+)\t(.+)", r"1-1\t0-6\t\1\t\2", PLAIN), {"word_column": "3"}),
        (re.sub(r"(.+)\t(.+)", r"1\t\1\t\2\tO", PLAIN), {"tag_column": "3"}),
        (TABLE.replace(",", "\t"), {}),
        (TABLE, {"name": "a.csv"}),
        (TABLE.replace("sentence_id", "Satz").replace(",", ";"), {"sentence_column": "Satz"}),
        (TABLE.partition("\n")[2], {"no_header": True, "sentence_column": "1", "word_column": "2", "tag_column": "3"}),
        (KAGGLE, {"name": "a.csv"}),
        ("A title\n" + KAGGLE.replace("\n,York", "\n\n,York").replace(",", "\t"), {}),
        ("word,tag\n" + PLAIN.replace("\t", ",").replace("\n\n", "\n,\n"), {"name": "a.csv"}),
        ("sentence_id,tokens,tags\n1,#tbt New York,O B-LOC I-LOC\n2,# Ann,O B-PER\n", {"name": "a.csv"}),
        (NUMBERED, {"labels": NAMES}),
        ("#tbt 0\nNew 1\nYork 2\n\n# 0\nAnn 3\n", {"labels": NAMES}),
        (
            json.dumps([{"w": words, "t": " ".join(tags)} for words, tags in EXPECTED]),
            {"word_column": "w", "tag_column": "t"},
        ),
    ],
)
def test_layouts_give_the_same_sentences(text, options):
    assert read(text, **options) == EXPECTED


def test_only_a_spreadsheets_quotes_are_removed():
    saved = 'Word\tTag\n""""\tO\n"3,5"\tO\nAnn\tB-PER\n'
    Path("a.txt").write_text(saved, "utf-16")
    assert read(None, "a.txt")[0][0] == ['"', "3,5", "Ann"]
    assert read(saved, quoting="none")[0][0] == ['""""', '"3,5"', "Ann"]
    assert read(saved + '"\tO\n')[0][0] == ['""""', '"3,5"', "Ann", '"']
    assert read('sentence_id\tword\ttag\n1\t"\tO\n1\tAnn\tB-PER\n1\t"\tO\n')[0][0] == ['"', "Ann", '"']
    assert read('"so"\tO\nAnn\tB-PER\n')[0][0] == ['"so"', "Ann"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('id,text\n1,"Ann, Bob"\n2,London\n3,Paris\n', {"name": "a.csv"}),
        ("id\ttext\n1\tAnn, Bob\n2\tLondon\n3\tParis\n", {}),
        ("Nr;Satz\n1;Ann, Bob\n2;London\n3;Paris\n", {"name": "a.csv", "word_column": "Satz"}),
    ],
)
def test_prediction_reads_a_tables_texts(text, options):
    assert read(text, model_tags=["O", "B-PER"], **options) == [("Ann, Bob", None), ("London", None), ("Paris", None)]


def test_what_was_read_is_shown():
    Path("a.txt").write_text(PLAIN.replace("\t", " B-NP "))
    shown = run(PREPROCESS, "--trainpref a.txt").err
    assert "a.txt, line 1: the first sentence starts with '#tbt/O New/B-LOC York/I-LOC'" in shown
    assert "column 2 also holds tags" in shown and "one sentence" not in shown
    Path("a.txt").write_text("1\tAnn\tB-PER\n1\tsings\tO\n" * 200)
    assert "one sentence of 400 words" in run(PREPROCESS, "--trainpref a.txt --overwrite").err


def test_parquet_has_the_names_of_its_tags():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    feature = {"feature": {"names": NAMES.split(","), "_type": "ClassLabel"}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    parquet.write_table(
        arrow.Table.from_pylist(list(map(json.loads, NUMBERED.splitlines())), metadata=metadata), "a.pq"
    )
    assert read(None, "a.pq") == EXPECTED


def test_conllu_gives_syntactic_words_and_any_column():
    assert read(CONLLU) == [(["Do", "n't", "go"], ["AUX", "PART", "VERB"])]
    assert read(CONLLU, word_column="lemma", tag_column="XPOS") == [(["do", "not", "go"], ["VB", "RB", None])]
    assert read(CONLLU, tag_column="6")[0][1] == ["Mood=Imp", "_", "_"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN, [words for words, _ in EXPECTED]),
        ("Ann B-new\nsings O\n", [["Ann", "sings"]]),
        ("New\nYork\n\nAnn\n", [["New", "York"], ["Ann"]]),
        ("Ann sings well\n\nBob dances badly\n", None),
        ("Ann and I\n", None),
        ("Plan B\n", None),
        ("London\nParis\n", None),
        ("今天天气很好，我们一起去北京的公园。\n\n明天我们去上海，然后再回到广州去。\n", None),
        ("# A title\n", None),
    ],
)
def test_prediction_tells_columns_from_raw_text(text, expected):
    assert read(text, model_tags=["O", "B-PER"]) == [(words, None) for words in expected or text.splitlines()]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (PLAIN + "sings\n", "", "a.txt, line 7 has 1 columns, and most lines have 2"),
        (PLAIN, "--tag-column 3", "a number from 1 to 2"),
        (PLAIN, "--labels O,B-LOC", "line 3: the tag 'I-LOC' is not among the 2"),
        (PLAIN, "--labels O,O", "a repeated name"),
        ("doc0\tAnn\tB-PER\ndoc0\tsings\tO\n", "", "--word-column 2 gives 'Ann sings'"),
        ("news\tAnn\tB-PER\nnews\tsings\tO\nnews\twell\tO\n", "", "column 1 seems to hold ids"),
        ("1-1\t0-3\tAnn\tB-PER\n1-2\t4-9\tsings\tO\n", "", "--word-column 3 gives 'Ann sings'"),
        ("1\tNew\tB-ORG\tB-LOC\n2\tTimes\tI-ORG\tO\n", "", "--tag-column 3 marks 2 of the first 2 words"),
        (PLAIN, "--input-format conll --sentence-column 1", "Drop the flags for tables"),
        ("a\nb\n", "", "a.txt has no tags"),
        ("a O\nb O\n", "", "every word has the tag 'O'"),
        ("\n\t\n", "", "a.txt is empty"),
        (NUMBERED, "", "line 1: the tags are numbers"),
        (NUMBERED, "--labels O,B-LOC,I-LOC", "line 2: the tag '3' is not among"),
        ('{"words": ["a"], "tags": ["O", "O"]}', "", "line 1 has 1 words and 2 tags"),
        ('{"words": ["a"], "tags": [["O"]]}', "", "is no tag"),
        ('{"words": "[\'a\']", "tags": "O"}', "", "the words are not a list"),
        (CONLLU + "4\tnow\n", "", "line 8 is not CoNLL-U"),
        (CONLLU, "--tag-column ner", "or one of id, form"),
    ],
)
def test_mistakes_are_named(text, flags, message):
    Path("a.txt").write_text(text)
    assert message in refusal(PREPROCESS, "--trainpref a.txt", flags)


@pytest.mark.shared
def test_real_files_have_their_published_sizes():
    found = run(PREPROCESS, "--trainpref", SHARED / "data/tagging/wnut17/wnut17train.conll.xz").err
    assert "train: 3,394 sentences, 62,730 words, 1,975 entities" in found
    sentences = read(None, SHARED / "data/tagging/ud-english-ewt/en_ewt-ud-dev.conllu.xz")
    assert (len(sentences), sum(len(words) for words, _ in sentences)) == (2001, 25147)


def test_raw_text_is_split_as_bert_splits_it():
    tokenizers = pytest.importorskip("tokenizers")
    text = " (Zoe\u0308's  $3.50\u00a0caf\u00e9\u2014北京ok \u200bLon\u200bdon\u200b \U0001f600!"
    cleaned = tokenizers.normalizers.BertNormalizer(lowercase=False).normalize_str(text)
    expected = [word for word, _ in tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str(cleaned)]
    assert [text[start:end].replace("\u200b", "") for start, end in split_words(text, None)] == expected


def test_a_word_without_tokens_gets_the_unknown_one():
    pytest.importorskip("tokenizers")
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nsing\n##s\n")
    tokenizer = load_tokenizer("vocab.txt")
    assert encode_words(["\u200b", "sings", "", "sing sing", "\x07"], tokenizer) == (
        [1, 4, 5, 1, 4, 4, 1],
        [0, 1, 3, 4, 6],
    )
    assert encode_words(["\u200b"], tokenizer) == ([1], [0])


@pytest.mark.hub
def test_byte_level_bpe_sees_words_with_their_leading_space():
    tokenizer, words = load_tokenizer("hf:distilbert/distilgpt2"), ["Hi", "Zyxwv", "\U0001f600", "北", "."]
    ids, firsts = encode_words(words, tokenizer)
    assert ids == tokenizer.encode(" ".join(words))
    pieces = [tokenizer.decode(ids[first:end]) for first, end in zip(firsts, [*firsts[1:], len(ids)], strict=True)]
    assert pieces == ["Hi", " Zyxwv", " \U0001f600", " 北", " ."]
