"""The authors' records, whole and damaged."""

import bz2
import copy
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.readers.file_kinds import zstd
from support import refusal, run
from support.tables import PLUGIN, write_lines

plugin = lmkit.import_user_dir(PLUGIN)
TASK = f"--user-dir {PLUGIN} --task hybrid_table_mlm"
PASSAGE = {
    "text": "Hello . Ann left Rome for Oslo .",
    "s_loc": [8, 32],
    "pair_locs": [[[8, 11]], [[26, 30]]],
    "all_links": {"ann": [[8, 11]], "rome": [[17, 21]]},
}
RECORD = {
    "s1_text": "Ann of Rome met Bob in Oslo .",
    "s1_all_links": {"ann": [[0, 3]], "rome": [[7, 11]], "bob": [[16, 19]], "oslo": [[23, 27]]},
    "sentence_pairs": [{"pair": ["ann", "oslo"], "s2s": [PASSAGE]}],
    "table_pairs": [
        {
            "tid": "t",
            "text": [["Name", "Town"], ["Cy", "Bern"], ["Ann", "near Rome"]],
            "index": [[[row, column] for column in (0, 130)] for row in (0, 5, 131)],
            "value_ranks": [[0, 0], [1, 2], [3, 999]],
            "value_inv_ranks": [[0, 0], [4, 5], [6, 7]],
            "all_links": {"ann": 1, "rome": 1, "cy": 1},
            "pairs": [
                {
                    "pair": ["ann", "rome"],
                    "s1_pair_locs": [[[0, 3]], [[7, 11]]],
                    "table_pair_locs": {"2": [[[[2, 0], [0, 3]]], [[[2, 1], [5, 9]]]]},
                }
            ],
        }
    ],
}


def shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            raw = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    return Path(path)


def first_item():
    task = plugin.pretraining.HybridTableTask.setup(plugin.pretraining.HybridConfig(data="data-bin", mask_prob=1e-6))
    item = task.load_dataset(lmkit.Split("train")).item(0, np.random.default_rng(0))
    return [task.dictionary[token] for token in item["src_tokens"]], item


def changed(path, value):
    record = place = copy.deepcopy(RECORD)
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        place = place[step]
    place[last] = value
    return record


def test_types_come_from_the_record():
    run("preprocess", TASK, "--trainpref", write_lines("a.jsonl", [RECORD]))
    words, item = first_item()
    assert " ".join(words[10:]) == "Name Town Cy Bern Ann near Rome </s> Hello . Ann left Rome for Oslo . </s>"
    assert item["src_types"][[10, 13, 14, 16, 18]].tolist() == [
        [1, 1, 0, 0, 0, 0, 0],
        [1, 3, 5, 0, 2, 5, 0],
        [1, 1, 3, 0, 3, 6, 0],
        [1, 3, 3, 0, 128, 7, 0],
        [1, 1, 3, 0, 0, 0, 0],  # the passage is tied to Ann's cell
    ]
    assert item["answers"][-1].tolist() == [3, 0, 0, 1]
    assert words[5] == "[QUESTION]"  # Bob is in no evidence


def test_shards_and_json_lines_give_the_same_data_and_nothing_is_extracted():
    shard("s-08.tar", {"../../escape.json": RECORD, "._a.json": b"x", "a.txt": b"x"})
    Path("s-09.tar").write_bytes(gzip.compress(shard("s-09.tar", {"b.json": RECORD}).read_bytes()))
    err = run("preprocess", TASK, "--trainpref s-{08..09}.tar --destdir tar").err
    assert "2 x members that are no .json file" in err
    run("preprocess", TASK, "--destdir lines --trainpref", write_lines("a.jsonl", [RECORD] * 2))
    assert all(path.read_bytes() == Path("lines", path.name).read_bytes() for path in Path("tar").glob("*.bin"))
    assert len(lmkit.DataFolder("tar").open("train.evidence")) == 2  # each is stored once
    assert not list(Path("..").parent.glob("escape.json"))
    assert "s-10.tar" in refusal("preprocess", TASK, "--trainpref s-{08..10}.tar")


def test_text_only_records_get_two_passages():
    other = {"pair": ["ann", "rome"], "s2s": [PASSAGE | {"pair_locs": [[[8, 11]], [[17, 21]]]}]}
    record = {key: RECORD[key] for key in ("s1_text", "s1_all_links")} | {"pairs": [*RECORD["sentence_pairs"], other]}
    run("preprocess", TASK, "--trainpref", write_lines("a.jsonl", [record]))
    words, item = first_item()
    assert (words.count("Hello"), len(item["questions"]), item["src_types"][:, 1:].any()) == (2, 3, False)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("table_pairs.0.text.1", ["Cy"], "ragged rows"),
        ("table_pairs.0.text.1", ["", None], "1 with both"),
        ("table_pairs.0.text", [], "empty tables"),
        ("table_pairs.0.text.2.1", "", "spans outside their text"),
        ("table_pairs.0.value_ranks", None, "1 with both"),
        ("table_pairs", None, "1 with sentences only"),
        ("sentence_pairs", [], "1 with tables only"),
        ("s1_all_links.bob", [[16, 99], [-1, 2]], "2 x spans outside their text"),
        ("s1_all_links.bob", [[3, 4]], "spans without a token"),
        ("s1_all_links.bob", [[0, 11], [7, 19]], "1 with both"),
        ("sentence_pairs.0.s2s.0.pair_locs.1", [], "pair is not marked"),
        ("sentence_pairs.0.s2s.0.s_loc", [8, 500], "outside their passage"),
    ],
)
def test_flaws_are_mended_and_named(path, value, message):
    err = run("preprocess", TASK, "--trainpref", shard("a.tar", {"7.json": changed(path, value)})).err
    assert message in err
    assert ("a.tar, 7.json" in err) == (not message.startswith("1 with"))
    run("train data-bin --disable-validation --no-save --max-update 3 --encoder-embed-dim 16", TASK)


@pytest.mark.parametrize("damage", ["inside a record", "between records", "in a header"])
def test_a_damaged_shard_is_named_with_its_last_whole_record(damage):
    whole = shard("a.tar", {f"{n}.json": RECORD for n in range(3)}).read_bytes()
    with tarfile.open("a.tar") as archive:
        at = archive.getmember("2.json").offset
    cut = {"inside a record": whole[: at + 600], "between records": whole[:at]}
    Path("a.tar").write_bytes(cut.get(damage, whole[:at] + b"garbage" + whole[at + 7 :]))
    assert "a.tar, after 1.json" in refusal("preprocess", TASK, "--trainpref a.tar")
    assert not Path("data-bin").exists()
    assert "train: 2 records" in run("preprocess", TASK, "--trainpref a.tar --bad-records skip").err


COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress, ".zst": zstd.compress}


def read_shard(name, content):
    """The records of a shard, and the messages about what was wrong with it."""
    Path(name).write_bytes(content)
    problems, messages = lmkit.Findings(), []
    records = [record for _, record in plugin.shards.read_records([lmkit.TextFile(Path(name))], problems)]
    problems.report(messages.append, "Unreadable")
    return records, " ".join(messages)


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_shard_that_is_cut_anywhere_is_damaged(suffix):
    compress, records = COMPRESSIONS[suffix], [{"number": number} for number in range(3)]
    names = ["0.json", f"{'long' * 30}.json", "2.json"]  # a long name takes a header of its own
    whole = shard("whole.tar", dict(zip(names, records, strict=True))).read_bytes()
    end = 8 * tarfile.BLOCKSIZE  # of the last member
    assert read_shard(f"a.tar{suffix}", compress(whole)) == (records, "")
    assert read_shard("piped", compress(whole[:700]) + compress(whole[700:])) == (records, "")
    for length in range(0, end + tarfile.BLOCKSIZE, 128):
        found, message = read_shard(f"a.tar{suffix}", compress(whole[:length]))
        assert ("damaged shards" in message, found) == (True, records[: len(found)]), length
    assert "more data follows" in read_shard(f"a.tar{suffix}", compress(whole + whole))[1]
    if suffix:
        packed = compress(whole)
        for length in (1, 20, len(packed) // 2, len(packed) - 5, len(packed) - 1):
            assert "damaged shards" in read_shard(f"a.tar{suffix}", packed[:length])[1], length


def test_all_unreadable_records_are_named_in_one_pass():
    shard("a.tar", {"0.json": b"{oops", "1.json": RECORD, "2.json": {"s1_text": "x"}, "3.json": [1]})
    Path("b.jsonl").write_text(f"{json.dumps(RECORD)}\n\n{{oops\n{json.dumps(changed('s1_text', None))}\n")
    message = refusal("preprocess", TASK, "--trainpref a.tar b.jsonl")
    wanted = ["a.tar, 0.json", "2.json: the key 's1_all_links'", "3.json", "b.jsonl, line 3", "b.jsonl, line 4"]
    assert [place for place in wanted if place not in message] == []
