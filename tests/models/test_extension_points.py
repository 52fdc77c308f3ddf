"""Feed-forward layers, losses from inside the model, named heads and model transforms, through the commands."""

import math
from pathlib import Path

import pytest
import torch

import lmkit
from support import ROOT, TINY, make_data, prose, run, saved
from support.tables import write_lines

PLUGIN = f"--user-dir {ROOT}/tests/support/extensions.py"
SHORT = f"{PLUGIN} --max-update 2 --log-interval 1"
NOISY = "--dropout 0.1 --activation-dropout 0.1"


def losses(result):
    return [row["loss"] for row in result.rows()]


def test_the_feed_forward_class_is_the_built_in_layer_and_takes_its_pretrained_weights(train):
    train("--max-update 1 --save-dir start")
    flags = f"{SHORT} {NOISY} --lr 0.01 --finetune-from-model start/checkpoint_last.pt --mask-prob 0.4"
    built_in, own = train(flags, "--save-dir built-in"), train(flags, "--arch same_feed_forward --save-dir own")
    assert losses(own) == pytest.approx(losses(built_in), rel=1e-5)
    assert "stack.blocks.0.feed_forward.up.weight" in saved("own")["model"]


def test_a_layers_loss_is_added_with_its_weight_and_stays_out_of_perplexity(train):
    rows = train(SHORT, "--arch penalized --mask-prob 0.4").rows()
    for row in rows:
        assert row["penalty_loss"] > 0
        assert row["loss"] == pytest.approx(row["nll_loss"] + 0.5 * row["penalty_loss"], rel=1e-4)
        assert row["ppl"] == pytest.approx(2 ** row["nll_loss"], rel=1e-4)


def test_a_layers_loss_counts_once_when_activations_are_recomputed_or_batches_split(train):
    flags = f"{SHORT} {NOISY} --arch penalized --mask-prob 0.4 --adam-eps 1e-3"
    expected = train(flags, "--save-dir plain").rows()
    for name, more in (("recomputed", "--checkpoint-activations"), ("split", "--batch-size 2 --update-freq 2")):
        for row, plain in zip(train(flags, more, "--save-dir", name).rows(), expected, strict=True):
            for key in ("loss", "penalty_loss", "gnorm"):
                assert row.get(key, 0) == pytest.approx(plain.get(key, 0), rel=1e-4)


def test_a_layers_loss_joins_a_classifiers():
    write_lines("train.jsonl", [{"text": line, "label": "cat" in line} for line in prose(12).splitlines()])
    run("preprocess --task sentence_prediction --trainpref train.jsonl --validpref train.jsonl --destdir data")
    row = run("train data --task sentence_prediction --arch penalized", TINY, SHORT).rows()[-1]
    assert row["loss"] == pytest.approx(row["main_loss"] + 0.5 * row["penalty_loss"], rel=1e-4)
    assert "ppl" not in row

    model, tokens = lmkit.load("checkpoints/checkpoint_last.pt").model, torch.tensor([[0, 5, 6, 2]])
    logits, extra = model(tokens, return_all_hiddens=True)
    torch.testing.assert_close(logits, model(tokens)[0])
    assert (logits.shape, len(extra["inner_states"])) == ((1, 2), 2)


def test_named_heads_are_recorded_run_and_left_out_by_another_task(train):
    train(SHORT, "--task named_heads --criterion contrast")
    path = "checkpoints/checkpoint_last.pt"
    assert lmkit.Checkpoint.read(path).heads.named == ("tags", "embedding")
    output, extra = lmkit.load(path).model(torch.tensor([[0, 5, 6], [0, 7, 1]]), torch.tensor([3, 2]))
    assert (output is extra["tags"], output.shape, extra["embedding"].shape) == (True, (2, 3, 2), (2, 8))
    assert "heads.tags" in train(SHORT, "--finetune-from-model", path, "--save-dir other").err
    assert not [name for name in saved("other")["model"] if name.startswith("heads.")]


def test_a_model_of_ones_own_has_heads_to_fill():
    model = lmkit.Model()
    model.heads["score"] = torch.nn.Linear(2, 1, bias=False)
    assert list(model.state_dict()) == ["heads.score.weight"]


def test_a_transform_runs_after_loading_and_again_when_its_checkpoint_is_opened(train, data):
    start = train("--max-update 2 --save-dir start").rows()[-1]
    flags = f"{SHORT} --finetune-from-model start/checkpoint_last.pt --model-transform adapters --adapter-rank 3"
    assert train(flags, "--lr 0 --save-dir still").rows()[-1]["loss"] == pytest.approx(start["loss"], rel=1e-5)

    flags += " --lr 0.05 --warmup-updates 0 --total-num-update 4"
    whole = train(flags, "--max-update 4 --save-dir whole").rows()[-1]
    train(flags)
    assert train(flags, "--max-update 4").rows()[-1]["loss"] == whole["loss"]
    before, after = saved("start")["model"], saved("whole")["model"]
    assert all(torch.equal(weight, after[name.replace("qkv.", "qkv.linear.")]) for name, weight in before.items())
    assert after["stack.blocks.0.attention.qkv.up.weight"].count_nonzero() == 3 * 48
    row = run("validate", data, PLUGIN, "--path whole/checkpoint_last.pt --log-format json").rows()[-1]
    assert row["loss"] == pytest.approx(whole["loss"], rel=1e-5)


def test_weights_on_the_class_count_and_only_the_token_loss_gives_perplexity_and_bits():
    data = make_data("data", prose(20), flags="--tokenizer char")
    sizes = "--decoder-embed-dim 16 --tokens-per-sample 16 --batch-size 4 --log-format json"
    row = run("train", data, "--task language_modeling --criterion two_terms", sizes, SHORT).rows()[-1]
    assert row["loss"] == pytest.approx(row["tokens_loss"] + 0.25 * row["extra_loss"], rel=1e-4)
    assert row["ppl"] == pytest.approx(2 ** row["tokens_loss"], rel=1e-4)
    evaluate = f"eval-lm {data} {PLUGIN} --gen-subset valid --path checkpoints/checkpoint_last.pt --log-format json"
    own, plain = (run(evaluate, flags).rows()[-1] for flags in ("", "--criterion cross_entropy"))
    assert math.isclose(own["bits_per_byte"], plain["bits_per_byte"], rel_tol=1e-4)


def test_a_loss_that_is_not_on_tokens_has_no_perplexity(train):
    rows = train(SHORT, "--criterion absolute_error").rows()
    assert rows and not [row for row in rows if "ppl" in row]


def test_a_task_without_a_config_has_the_options_of_its_base_class(data):
    Path("bare.py").write_text(
        "import lmkit\n"
        "@lmkit.register_task('bare_task')\n"
        "class Bare(lmkit.Task):\n"
        "    def load_dataset(self, split):\n"
        "        raise lmkit.UserError(f'got {self.cfg.data}')\n"
    )
    flags = "--user-dir bare.py --task bare_task --arch bert_small --criterion masked_lm"
    assert f"got {data}" in run("train", data, flags, status=2).err
