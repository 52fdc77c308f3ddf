import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.criterions.bert_pretraining import BertPretrainingCriterion
from lmkit.data.datasets._sentences import index_runs
from lmkit.distributed.device import HOST
from support import ROOT, TINY, make_data, prose, random_model, refusal, run, saved


def numbered_data(documents=30):
    """Word `d.s.w` is word w of sentence s of document d."""
    rng = np.random.default_rng(0)
    shapes = [rng.integers(2, 9, rng.integers(2, 12)) for _ in range(documents)]
    lines = [
        [" ".join(f"{d}.{s}.{w}" for w in range(size)) for s, size in enumerate(shape)]
        for d, shape in enumerate(shapes)
    ]
    make_data("data", "\n\n".join("\n".join(document) for document in lines) + "\n")
    return {word for document in lines for line in document for word in line.split()}


def setup(data="data", **options):
    return lmkit.BertPretrainingTask.setup(lmkit.BertPretrainingConfig(data=data, **options))


def epoch(task, number=1):
    """Each sample's segments as (document, sentence, word) before masking, with its label."""
    dataset = task.load_dataset(lmkit.Split("train", training=True, epoch=number))
    batch = dataset.batch(np.arange(len(dataset)), 1, number)
    inputs = batch["net_input"]
    assert (inputs["src_lengths"] <= dataset.sizes(np.arange(len(dataset)))).all()
    for row, length in enumerate(inputs["src_lengths"]):
        masked = batch["target"][row, :length] >= 0
        ids = np.where(masked, batch["target"][row, :length], inputs["src_tokens"][row, :length])
        assert (ids[0], ids[-1], masked[ids < 4].any(), masked.any()) == (0, 2, False, True)
        parts = [ids[inputs["src_segments"][row, :length] == segment] for segment in (0, 1)]
        assert parts[0][-1] == 2
        words = [[tuple(map(int, task.dictionary[token].split("."))) for token in part if token > 3] for part in parts]
        yield *words, batch.get("pair_target", np.zeros(len(dataset)))[row]


@pytest.mark.parametrize("head", ["sop", "none"])
def test_samples_are_whole_sentences_of_one_document_and_no_word_is_lost(head):
    words = numbered_data()
    samples = list(epoch(setup(tokens_per_sample=24, binary_head=head)))
    for first, second, swapped in samples:
        in_order = second + first if swapped else first + second
        assert in_order == sorted(in_order)
        assert (len({word[0] for word in in_order}), in_order[0][2], bool(second)) == (1, 0, head == "sop")
        assert len(in_order) <= 24 - 2 - (head == "sop")
    assert {".".join(map(str, word)) for first, second, _ in samples for word in first + second} == words
    assert np.mean([label for *_, label in samples]) == pytest.approx(0.5 * (head == "sop"), abs=0.15)


def test_a_false_next_sentence_is_from_another_document():
    numbered_data()
    samples = list(epoch(setup(tokens_per_sample=24, binary_head="nsp")))
    assert all((first[0][0] != second[0][0]) == label for first, second, label in samples)
    assert all(second[0][1] == first[-1][1] + 1 for first, second, label in samples if not label)
    assert {label for *_, label in samples} == {0, 1}


def test_a_false_next_sentence_has_the_shape_of_a_true_one():
    numbered_data(documents=400)
    task = setup(tokens_per_sample=24, binary_head="nsp")
    runs = task.load_dataset(lmkit.Split("train", training=True, epoch=1)).runs
    false = [(run, first, second) for run, (first, second, label) in zip(runs, epoch(task), strict=True) if label]
    assert len(false) > 300
    for (start, end, length), first, second in false:
        assert len(first + second) == length
        assert len({word[:2] for word in first + second}) == end - start
        assert len({word[0] for word in second}) == 1
        assert (second[0][1] > 0, second[0][2]) == (True, 0)  # it starts a sentence, but not a document
    assert len({second[0][0] for *_, second in false}) > 150


def topical_documents(count, seed):
    """Each document draws its words from four of 200, and has sentences of any length."""
    rng = np.random.default_rng(seed)
    topics = [rng.choice(200, 4, replace=False) for _ in range(count)]
    sentences = [[rng.choice(topic, rng.integers(4, 9)) for _ in range(4)] for topic in topics]
    return "\n\n".join("\n".join(" ".join(f"w{n}" for n in line) for line in lines) for lines in sentences) + "\n"


def test_next_sentence_prediction_is_learned_from_scratch():
    make_data("data", topical_documents(1000, seed=1), topical_documents(200, seed=2))
    command = "train data --task bert_pretraining --binary-head nsp --tokens-per-sample 20 --batch-size 32 --cpu"
    command += " --encoder-embed-dim 64 --encoder-attention-heads 2 --no-save --log-format json --validate-interval 99"
    untrained, trained = (run(command, f"--max-update {updates}").rows()[-1] for updates in (1, 150))
    assert untrained["nsp_accuracy"] < 60
    assert trained["nsp_accuracy"] > 85


def test_a_run_of_the_earlier_default_architecture_resumes_with_it(data):
    run("train", data, "--task bert_pretraining --arch bert_small --max-update 1", TINY)
    run("train", data, "--task bert_pretraining --max-update 2", TINY)
    model = saved("checkpoints")["config"]["model"]
    assert (model["_name"], model["dropout"], model["initialization"]) == ("bert_small", 0.1, "normal")


def test_the_index_differs_in_each_epoch():
    numbered_data()
    task = setup(tokens_per_sample=40, short_seq_prob=0.5)
    runs = [task.load_dataset(lmkit.Split("train", True, number)).runs.tolist() for number in (1, 2, 1)]
    assert runs[0] == runs[2] != runs[1]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_on_any_sizes(seed):
    rng = np.random.default_rng(seed)
    sizes, least = rng.integers(0, 14, 300).astype(np.int32), 1 + seed % 2
    edges = np.sort([0, 300, *rng.integers(300, size=60)])
    runs, unused = index_runs(sizes, np.stack([edges[:-1], edges[1:]], 1), 0, 16, 0.3, least, seed)
    covered = {line for first, end, _ in runs for line in range(first, end) if sizes[line]}
    assert len(covered) + unused == np.count_nonzero(sizes)
    assert unused == sum(np.count_nonzero(sizes[a:b]) == least - 1 == 1 for a, b in itertools.pairwise(edges))
    for first, end, length in runs:
        count = np.count_nonzero(sizes[first:end])
        assert (length, edges.searchsorted(first, "right")) == (sizes[first:end].sum(), edges.searchsorted(end))
        assert count == least or (count > least and length <= 16)


def test_a_tenth_of_the_samples_aim_shorter():
    runs, _ = index_runs(np.ones(10**6, np.int32), np.array([[0, 10**6]]), 0, 100, 0.1, 2, 1)
    short = runs[runs[:, 2] < 100, 2]
    assert (len(short) / len(runs), short.mean()) == pytest.approx((0.1, 50), rel=0.1)


def test_ngrams_of_whole_words_reach_fifteen_percent():
    make_data("data", "a ##b c d ##e ##f\n" * 4000)
    dataset = setup(tokens_per_sample=200, mask_whole_words=True, mask_max_ngram=3).load_dataset(lmkit.Split("train"))
    batch = dataset.batch(np.arange(len(dataset)), 1, 1)
    masked, dictionary = batch["target"] >= 0, setup().dictionary
    ids = np.where(masked, batch["target"], batch["net_input"]["src_tokens"])
    continues = np.isin(ids, [dictionary.index(piece) for piece in ("##b", "##e", "##f")])
    assert (masked[:, 1:] == masked[:, :-1])[continues[:, 1:]].all()
    assert masked.sum() / (ids > 3).sum() == pytest.approx(0.15, abs=0.004)
    stretches = [
        list(run)
        for chosen, run in itertools.groupby(zip(masked.flat, continues.flat, strict=True), lambda x: x[0])
        if chosen
    ]
    words = np.bincount([sum(not joined for _, joined in run) for run in stretches]) / len(stretches)
    assert words[1:4] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.08)


@pytest.mark.parametrize(("segmenter", "pairs"), [("jieba", True), ("none", False)])
def test_chinese_words_come_from_a_segmenter(segmenter, pairs):
    pytest.importorskip("tokenizers")
    Path("vocab.txt").write_text("\n".join(["[UNK]", *"我们喜欢学习中文"]), encoding="utf-8")
    make_data("data", "我们喜欢学习中文\n" * 400, flags="--tokenizer vocab.txt")
    task = setup(
        tokens_per_sample=66, binary_head="none", short_seq_prob=0, mask_whole_words=True, word_segmenter=segmenter
    )
    masked = task.load_dataset(lmkit.Split("train")).batch(np.arange(50), 1, 1)["target"][:, 1:-1] >= 0
    assert (masked[:, ::2] == masked[:, 1::2]).all() == pairs
    assert 0.1 < masked.mean() < 0.2


def test_documents_that_cannot_give_a_pair():
    make_data("data", "a b\n\nc d\n\ne\n")
    assert "3 of its 3 documents have one sentence" in refusal("train data --task bert_pretraining")
    run("train data --task bert_pretraining --binary-head none --max-update 1 --no-save", TINY)
    make_data("one", "a b\nc d\n\ne\n")
    assert "1 usable document of 2" in refusal("train one --task bert_pretraining --binary-head nsp")
    make_data("long", "a b\n" + "c " * 30 + "\n\ne\n")
    report = run("train long --task bert_pretraining --max-update 1 --no-save", TINY).err
    assert ("1 of 2 documents have one sentence" in report, "leaving out 19 of 32 tokens" in report) == (True, True)


def test_both_losses_are_those_of_bert_for_pretraining():
    transformers = pytest.importorskip("transformers")
    numbered_data()
    ours = lmkit.load(random_model("data", "--task bert_pretraining --arch bert_base --norm-eps 1e-5"))
    run("convert random.pt exported --to huggingface")
    theirs = transformers.AutoModelForPreTraining.from_pretrained("exported")
    assert (theirs.config.architectures, theirs.config.layer_norm_eps) == (["BertForPreTraining"], 1e-5)
    batch = HOST.put(setup(tokens_per_sample=40).load_dataset(lmkit.Split("train")).batch(np.arange(8), 1, 1))
    losses = BertPretrainingCriterion(None, ours.task)(ours.model, batch).losses
    tokens, lengths, segments = (batch["net_input"][key] for key in ("src_tokens", "src_lengths", "src_segments"))
    real = torch.arange(tokens.size(1)) < lengths[:, None]
    output = theirs(tokens, real, segments, labels=batch["target"], next_sentence_label=batch["pair_target"])
    order = F.cross_entropy(output.seq_relationship_logits, batch["pair_target"]).item()
    means = {name: (total / count).item() for name, (total, count) in losses.items()}
    assert means == pytest.approx({"mlm": output.loss.item() - order, "sop": order}, abs=1e-5)


def test_both_losses_are_logged_and_a_split_batch_changes_neither(data):
    command = ("train", data, "--task bert_pretraining --max-update 3 --no-save", TINY, "--tokens-per-sample 30")
    whole, split = run(*command, "--batch-size 6").rows()[0], run(*command, "--batch-size 2 --update-freq 3").rows()[0]
    keys = ("mlm_loss", "sop_loss", "mlm_accuracy", "sop_accuracy", "gnorm")
    assert [split[key] for key in keys] == pytest.approx([whole[key] for key in keys], rel=1e-4)
    assert whole["loss"] == pytest.approx(whole["mlm_loss"] + whole["sop_loss"])


@pytest.mark.parametrize("recipe", ["english", "chinese"])
def test_the_recipes_run(recipe):
    make_data("data", prose(30))
    row = run("train data --config", ROOT / f"examples/bert/{recipe}.yaml", TINY, "--max-update 1").rows()[-1]
    assert row["split"] == "valid"
