import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.data.storage.indexed_writer import IndexedWriter
from support import ROOT, make_data, prose, random_model, reference_cases, refusal, run, same_weights

LM = "--task language_modeling"


def dataset(folder, **options):
    task = lmkit.LanguageModelingTask.setup(lmkit.LanguageModelingConfig(data=str(folder), **options))
    return task.load_dataset(lmkit.Split("valid"))


def eval_lm(data, model, flags=""):
    return run("eval-lm", Path(data), "--gen-subset valid --log-format json --cpu --path", model, flags).rows()[-1]


def test_inputs_and_targets_are_fairseqs():
    cases = reference_cases("batching/blocks.json")
    cases = [case for case in cases if max(map(len, case["blocks"])) <= case["block_size"] > 1]
    assert len(cases) >= 10
    for number, case in enumerate(cases):
        folder = Path(str(number))
        folder.mkdir()
        (folder / "dict.txt").write_text("".join(f"w{n} 1\n" for n in range(2000)))
        with IndexedWriter(folder / "valid", np.uint16) as writer:
            writer.add(np.concatenate(case["sentences"]), case["sizes"])
        samples = dataset(folder, tokens_per_sample=case["block_size"], sample_break_mode=case["break_mode"])
        batches = [samples.batch(np.array([index]), 1, 1) for index in range(len(samples))]
        assert [batch["target"][0].tolist() for batch in batches] == case["blocks"]
        assert [batch["net_input"]["src_tokens"][0].tolist() for batch in batches] == case["lm_sources"]


def test_the_line_after_a_truncated_one_starts_from_the_end_token():
    make_data("data", "a a a a a\nb\n")
    samples = dataset("data", tokens_per_sample=3, sample_break_mode="eos", shorten_method="truncate")
    assert samples.batch(np.array([1]), 1, 1)["net_input"]["src_tokens"].tolist() == [[2, 5]]


@pytest.mark.parametrize("arch", ["llama_small --decoder-kv-heads 2", "gpt2", "transformer_lm"])
def test_a_causal_model_cannot_see_ahead(data, arch):
    model = lmkit.load(random_model(data, f"{LM} --arch {arch}"))
    first, second = model.log_probs([2, 5, 6, 7, 8]), model.log_probs([2, 5, 6, 9, 4])
    assert torch.equal(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


@pytest.mark.parametrize("arch", ["llama_small", "gpt2"])
def test_isolated_sequences_score_as_if_each_were_alone(arch):
    make_data("data", "a b c\nb\n\nc a\n\nb b a\n")
    model = random_model("data", f"{LM} --arch {arch}")
    alone = eval_lm("data", model, "--sample-break-mode eos")["loss"]
    assert eval_lm("data", model, "--isolate lines")["loss"] == pytest.approx(alone, rel=1e-5)
    assert eval_lm("data", model)["loss"] != pytest.approx(alone, rel=1e-3)
    handle, documents = lmkit.load(model), ["a b c\nb\n\n", "c a\n\n", "b b a\n"]
    nats = sum(-handle.log_probs(ids[:-1]).gather(1, ids[1:, None]).sum() for ids in map(handle.encode, documents))
    row = eval_lm("data", model, "--isolate documents")
    assert row["loss_nats"] * row["tokens"] == pytest.approx(float(nats), rel=1e-5)


def test_a_context_window_scores_each_token_once_with_more_context(trained, causal):
    stream = torch.from_numpy(np.insert(np.fromfile(trained / "data/valid.bin", np.uint16).astype(int), 0, 2))
    model, nats = lmkit.load(causal), 0.0
    for start in range(0, len(stream) - 1, 12):
        window = stream[max(start - 20, 0) : start + 13]
        nats -= model.log_probs(window[:-1]).gather(1, window[1:, None])[min(start, 20) :].sum().item()
    row = eval_lm(trained / "data", causal, "--context-window 20")
    assert (row["tokens"], row["ntokens"], row["loss_nats"]) == (len(stream) - 1,) * 2 + (
        pytest.approx(nats / (len(stream) - 1), rel=1e-4),
    )
    assert row["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / (trained / "data.valid.txt").stat().st_size, rel=1e-4
    )
    with_context, without = (
        eval_lm(trained / "data", causal, f"--gen-subset train {flags}")["loss"]
        for flags in ("--context-window 20", "--tokens-per-sample 12")
    )
    assert with_context < without


def test_eval_lm_scores_no_bos_cuts_nothing_and_knows_when_bytes_mean_nothing(data):
    model = random_model(data, f"{LM} --add-bos-token --shorten-method truncate --tokens-per-sample 5")
    row = eval_lm(data, model)
    assert (row["tokens"], "bits_per_byte" in row) == (lmkit.DataFolder(data).open("valid").total, False)


def test_eval_lm_refuses_what_would_mean_nothing(trained, causal):
    command = ("eval-lm", trained / "data", "--gen-subset valid --path")
    assert "leaves none to score" in refusal(*command, causal, "--context-window 32")
    assert "lmkit-validate" in refusal(*command, trained / "checkpoint_last.pt")
    assert "no split 'test'" in refusal("eval-lm", trained / "data", "--path", causal)


def test_a_masked_architecture_is_refused(data):
    assert "is for masked language" in refusal("train", data, LM, "--arch modernbert_small")


def test_a_narrower_width_alone_works_and_resumes_exactly(data):
    command = (
        "train",
        data,
        LM,
        "--arch transformer_lm --decoder-embed-dim 16 --tokens-per-sample 8 --batch-size 4 --cpu",
    )
    run(*command, "--max-update 4 --save-dir whole")
    run(*command, "--max-update 2")
    run(*command, "--max-update 4")
    assert same_weights("whole", "checkpoints")


def test_a_wordpiece_corpus_that_is_already_cut():
    pytest.importorskip("tokenizers")
    Path("vocab.txt").write_bytes(b"\xef\xbb\xbf<unk>\r\nplay\r\n##ing\r\nthe\r\n#\r\n")
    cut = lmkit.DataFolder(make_data("cut", "the play ##ing\n", flags="--tokenizer vocab.txt"))
    raw = lmkit.DataFolder(make_data("raw", "The Playing\n", flags="--tokenizer vocab.txt"))
    assert cut.open("train")[0].tolist() == raw.open("train")[0].tolist() == [3, 1, 2, 6]
    assert cut.tokenizer().decode([3, 1, 2]) == "the playing"
    Path("vocab.txt").write_text("a 5\n")
    assert "vocab.txt, line 1" in refusal("preprocess --trainpref raw.train.txt --tokenizer vocab.txt")


def test_the_gpt2_recipe_runs():
    pytest.importorskip("tokenizers")
    Path("vocab.txt").write_text("\n".join(["<unk>", *sorted(set(prose(99).split()))]))
    make_data("data", prose(99), flags="--tokenizer vocab.txt --pretokenized")
    recipe = ROOT / "examples/gpt2/config.yaml"
    rows = run(
        "train data --config", recipe, "--decoder-layers 1 --decoder-embed-dim 32 --max-update 2 --log-format json"
    ).rows()
    assert rows[-1]["lr"] == 0
    run("convert checkpoints/checkpoint_last.pt model.pt --to lmkit")
    assert Path("model.pt").stat().st_size < Path("checkpoints/checkpoint_last.pt").stat().st_size / 2
    assert lmkit.load("model.pt").generate("the cat", max_new_tokens=2).startswith("the cat")


def test_the_extra_position_of_a_bos_token_does_not_upset_a_resume(data):
    command = ("train", data, LM, "--arch gpt2 --decoder-layers 1 --decoder-embed-dim 8 --add-bos-token")
    run(*command, "--max-update 1")
    assert "Resuming" in run(*command, "--max-update 2").err
