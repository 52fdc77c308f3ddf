"""Mining and sampling: what must hold for every example."""

import collections
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import lmkit
from support import SHARED, run
from support.tables import PLUGIN, table_files, write_lines

plugin = lmkit.import_user_dir(PLUGIN)
TASK = f"--user-dir {PLUGIN} --task hybrid_table_mlm"


def mine(tables="tables.jsonl", passages="passages.jsonl", share=0.2):
    files = [[lmkit.TextFile(Path(path))] for path in (tables, passages)]
    miner = plugin.mining.Miner(plugin.linked_tables.read_tables(*files, lmkit.Findings()), share, 1)
    return [[record for _, record in miner.records(split)] for split in ("train", "valid")]


def squeezed(text):
    return "".join(text.split())


def spellings(record):
    """Of each entity in the record's evidence, from its characters."""
    found = collections.defaultdict(set)
    for table in record["table_pairs"]:
        for entity, places in table["all_links"].items():
            found[entity] |= {table["text"][row][column][start:end] for (row, column), (start, end) in places}
    for passage in (passage for pair in record["sentence_pairs"] for passage in pair["s2s"]):
        for entity, spans in passage["all_links"].items():
            found[entity] |= {passage["text"][start:end] for start, end in spans}
    return found


def check_epoch(records, seed=1, **options):
    task = plugin.pretraining.HybridTableTask.setup(plugin.pretraining.HybridConfig(data="data", **options))
    dataset, tokenizer, budget = task.load_dataset(lmkit.Split("train")), task.tokenizer, task.cfg.budget
    opening, closing, asking = (task.dictionary.special(role) for role in ("bos", "eos", "question"))
    assert len(dataset) == len(records)
    sizes, seen = dataset.sizes(np.arange(len(dataset))), collections.Counter()
    for index, record in enumerate(records):
        item = dataset.item(index, np.random.default_rng([seed, index]))
        masked, types, parts = item["target"] != lmkit.IGNORE, item["src_types"], item["parts"]
        tokens = np.where(masked, item["target"], item["src_tokens"])
        query_end = tokens.tolist().index(closing)
        assert len(tokens) <= sizes[index] <= task.max_positions
        assert (tokens[0], tokens[-1], query_end <= budget.query + 1) == (opening, closing, True)
        assert np.bincount(parts)[1:].max() <= budget.evidence * (3 - parts.max())
        assert (types[:, 0] == (np.arange(len(tokens)) > query_end)).all()
        assert not masked[np.isin(tokens, [opening, closing, asking])].any()

        names = {plugin.evidence.entity_id(entity): entity for entity in record["s1_all_links"]}
        hidden, known = [names[entity] for _, entity in item["questions"].tolist()], spellings(record)
        assert len(set(hidden)) == len(hidden) <= 3
        assert (tokens[item["questions"][:, 0]] == asking).all()
        for number, first, last, _ in item["answers"].tolist():
            if first:
                wanted = {squeezed(tokenizer.decode(tokenizer.encode(text))) for text in known[hidden[number - 1]]}
                assert squeezed(tokenizer.decode(tokens[first : last + 1].tolist())) in wanted
                assert not masked[first : last + 1].any()
            seen["answered" if first else "unanswerable"] += 1
        assert sorted(item["answers"][item["answers"][:, 3] == 1, 0]) == list(range(1, len(hidden) + 1))

        # The query is its text with every mention of the hidden entities replaced, and no mention in it is masked.
        ids, offsets = lmkit.token_offsets(record["s1_text"], tokenizer)
        owners = [None] * len(ids)
        for entity, spans in record["s1_all_links"].items():
            for first, end in lmkit.token_spans(record["s1_text"], offsets, spans):
                owners[first:end] = [(entity, first)] * (end - first)
        if len(ids) <= budget.query:
            runs = [
                (owner, [ids[n] for n in run]) for owner, run in itertools.groupby(range(len(ids)), owners.__getitem__)
            ]
            words = [(o, t) for o, run in runs for t in ([asking] if o and o[0] in hidden else run)]
            assert tokens[1:query_end].tolist() == [token for _, token in words]
            assert not masked[1:query_end][[owner is not None for owner, _ in words]].any()
            assert [[o and o[0] for o, _ in words].index(e) + 1 for e in hidden] == item["questions"][:, 0].tolist()
            seen["whole queries"] += 1

        if record["table_pairs"]:
            cells = types[parts == 1][:, [2, 1]]
            assert not masked[parts == 1][cells[:, 0] > 0].any()
            assert len(set(cells[:, 1])) <= budget.columns
            runs = [len(list(run)) for _, run in itertools.groupby(cells.tolist())]
            assert max(runs) <= budget.cell
            seen["tied passages"] += bool(types[parts == 2, 1].any())
        seen["masked"] += masked.sum()
    return seen


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_every_example_of_odd_tables_is_sound(seed):
    tokenizer = ["whitespace", "sentencepiece --vocab-size 600"][seed % 2]
    run("preprocess", TASK, table_files(seed=seed, odd=True), "--valid-share 0.2 --destdir data --tokenizer", tokenizer)
    records = mine()[0]
    for length in (512, 96):
        seen = check_epoch(records, seed, tokens_per_sample=length, mask_prob=0.5)
        assert len(+seen) == 5, seen


@pytest.mark.shared
@pytest.mark.hub
def test_every_example_of_real_tables_is_sound():
    """The first 40 tables, or all with LMKIT_EXHAUSTIVE=1."""
    count = None if os.environ.get("LMKIT_EXHAUSTIVE") else 40
    for name in ("tables", "passages"):
        lines = lmkit.read_json(lmkit.TextFile(SHARED / f"data/tables/{name}.jsonl.xz"))
        write_lines(f"{name}.jsonl", (record for _, record in itertools.islice(lines, count)))
    flags = "--tables tables.jsonl --passages passages.jsonl --valid-share 0.2 --destdir data"
    run("preprocess", TASK, flags, "--tokenizer hf:distilbert/distilroberta-base")
    train, valid = mine()
    seen = check_epoch(train)
    print(len(train), len(valid), seen)
    assert seen["answered"] > len(train) > 200


def test_mining_keeps_queries_out_of_their_evidence_and_of_the_other_split():
    table_files(count=12)
    passages = [json.loads(line) for line in Path("passages.jsonl").read_text().splitlines()]
    texts = [(link, text) for record in passages for link, text in record["passages"].items()]
    for record in passages:  # every person's passage also quotes another, inside a longer sentence
        for number, link in enumerate(record["passages"]):
            if "born" in record["passages"][link]:
                record["passages"][link] += f" It is said that {texts[number][1].partition(' . ')[0]} ."
    write_lines("passages.jsonl", passages)
    train, valid = mine(share=0.4)
    assert len(train) > 20 < len(valid)
    for record in train + valid:
        assert not any(record["s1_text"] in text for text in list(plugin.records.texts_of([("", record)]))[1:])
    everything = "\n".join(plugin.records.texts_of(("", record) for record in train))
    assert not any(record["s1_text"] in everything for record in valid)


def test_examples_depend_on_the_seed_and_the_epoch_alone():
    run("preprocess", TASK, table_files(), "--valid-share 0.2 --destdir data")
    first, again, later = (run("inspect data --samples 12", TASK, f"--epoch {epoch}").out for epoch in (1, 1, 2))
    assert first == again != later
    assert all(mark in first for mark in ("query: ", "[QUESTION 1]", "⟦1: ", "|---", "passage of row"))
