import itertools
import json
from pathlib import Path

import pytest

from lmkit import UserError
from lmkit.cli.arguments import Arguments
from lmkit.cli.train import LINE
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import settings_from
from support import TINY, refusal, run, words

YAML = "task:\n  _name: masked_lm\noptimization:\n  lr: [1e-4]\n  max_update: 7\noptimizer:\n  adam_betas: (0.8,0.9)\n"


def config(flags="", inherited=()):
    return resolve(TRAINING, Arguments(LINE, words(flags)).settings(), inherited).config()


def from_file(content, name="run.yaml", flags=""):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return config(f"--config {name} {flags}").to_dict()


def test_flags_yaml_and_json_say_the_same():
    typed = config("--task masked_lm --lr 0.0001 --max_update=7 --adam-betas '(0.8, 0.9)'").to_dict()
    flat = {"task": "masked_lm", "lr": 1e-4, "max-update": 7, "adam_betas": [0.8, 0.9]}
    assert typed == from_file(YAML) == from_file(json.dumps(flat, indent="\t"), "run.json")
    assert typed == from_file(YAML.replace("\n", "\r\n").encode("utf-16")) == from_file("\ufeff" + YAML)
    assert typed == from_file(json.dumps(typed), "saved.json")


def test_the_order_of_precedence():
    layers = lambda flags, inherited=(): config(f"--task masked_lm {flags}", inherited).model.encoder_layers  # noqa: E731
    checkpoint = settings_from({"model": {"encoder_layers": 3}}, "checkpoint")
    Path("run.yaml").write_text("model:\n  encoder_layers: 4\n")
    assert layers("") == 2
    assert layers("", checkpoint) == 3
    assert layers("--config run.yaml", checkpoint) == 4
    assert layers("--encoder-layers 5 --config run.yaml", checkpoint) == 5


def test_dependent_sizes_follow_the_width():
    model = config("--task masked_lm --arch modernbert_base --encoder-embed-dim 96").model
    assert (model.encoder_attention_heads, model.encoder_ffn_embed_dim) == (3, 256)


def test_adam_and_roberta_bring_fairseqs_defaults():
    cfg = config("--task masked_lm --optimizer adam --arch roberta")
    assert (cfg.names["lr_scheduler"], cfg.optimization.clip_norm, cfg.model.dropout) == ("fixed", 0, 0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--task is required"),
        ("--task maskedlm", "Did you mean masked_lm"),
        ("--task masked_lm --max-updates 5", "Did you mean --max-update"),
        ("--task masked_lm --lr fast", "--lr is 'fast', but must be a number"),
        ("--task masked_lm --dropout 1.5", "at most 1"),
        ("--task masked_lm --batch-size 0", "at least 1"),
        ("--task masked_lm --power 2", "option of --lr-scheduler polynomial_decay"),
        ("--task masked_lm --encoder-layerdrop 0.2", "not supported"),
        ("--task masked_lm --optimizer nag", "lmkit-plugin install-fairseq"),
        ("--task masked_lm --finetune-from-model a.pt --reset-meters", "a.pt"),
        ("--task masked_lm --log-format jsn", "Did you mean json"),
        ("--task masked_lm --encoder-attention-heads 5", "not a multiple"),
        ("--task masked_lm --arch roberta --max-positions 8 --tokens-per-sample 9", "at most 8"),
    ],
)
def test_mistakes_on_the_command_line(flags, message, data):
    assert message in refusal("train", data, flags)
    assert not Path("checkpoints").exists()


def test_the_data_may_be_a_flag_but_not_be_given_twice(data, train):
    assert run("train --data", data, "--task masked_lm --max-update 1", TINY).rows()[0]["num_updates"] == 1
    assert "belongs to no flag" in train("--data other", status=2).err


def test_a_fairseq_flag_without_effect_gets_a_notice(train):
    assert "--fast-stat-sync changes nothing here" in train("--max-update 1 --fast-stat-sync").err


def test_of_several_merged_mappings_the_first_wins():
    common = from_file(YAML + "common:\n  <<: [{seed: 3}, {seed: 4, log_interval: 5}]\n")["common"]
    assert (common["seed"], common["log_interval"]) == (3, 5)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML + "dataset:\n  batch_sise: 4\n", "line 9.*Did you mean batch_size"),
        (YAML + "optimisation:\n  lr: 1\n", "line 9.*Did you mean optimization"),
        (YAML + "task: other\n", "line 8.*second time"),
        (YAML + "common:\n\tseed: 1\n", "line 9.*tabs"),
        (YAML + "seed: ${nowhere}\n", "line 8.*cannot be resolved"),
        ("task:\n  mask_prob: 0.2\n", "line 2.*--task is required"),
        (YAML + "update_freq: [1, null]\n", "line 8.*must be a whole number"),
        (YAML + "<<: base\n", "line 8.*merges a mapping"),
        ("- a\n", "must be a mapping"),
        ("a: " + "[" * 5000, "limit of 16"),
        (BOMB, "aliases"),
        ("a: &a [*a]\n", "aliases"),
        ("#" * 2**21, "limit of 1,048,576 bytes"),
    ],
    ids=itertools.count(),
)
def test_mistakes_in_a_file(content, message):
    with pytest.raises(UserError, match=f"run.yaml.*{message}"):
        from_file(content)
