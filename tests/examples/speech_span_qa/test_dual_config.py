"""Config files in the layout of DUAL's authors."""

import json
from pathlib import Path

import pytest

from benchmarks.cues import write_cues
from support import refusal, run, saved
from support.configs import options, suggested_command, write_config
from support.huggingface import save_model
from support.speech import USER

FILE = """\
data:
  data_dir: 'units'
Trainer:
  model_name_or_path: 'text-model'
  n_gpu: 1,
  max_len: 96
  output_dir: 'heard'
  per_gpu_train_batch_size: 3
  gradient_accumulation_steps: 2
  learning_rate: 2e-3
  warmup_steps: 1
  max_steps: 3
  evaluation_strategy: 'steps'
  eval_steps: 2
  fp16: True
"""


def test_a_file_trains_after_the_command_that_it_suggests():
    save_model("text-model", "longformer", "MaskedLM", vocab_size=140, max_position_embeddings=98)
    write_cues(Path("units"), "train", [64] * 4, seed=1)
    write_cues(Path("units"), "dev", [64], seed=2)
    command = ["train", USER, "--cpu --log-format json --config"]
    run(suggested_command(run(*command, write_config(FILE), status=2).err))

    result = run(*command, write_config(FILE.replace("'units'", "DATA")))
    assert "Trainer.n_gpu changes nothing here" in result.err
    assert [row["num_updates"] for row in result.rows("valid") if "frame_f1" in row] == [2, 3]
    config = saved("heard")["config"]
    assert (config["task"]["tokens_per_sample"], config["dataset"]["batch_size"]) == (96, 3)
    assert (config["optimization"]["lr"], config["optimization"]["update_freq"]) == ([2e-3], [2])


def test_the_flat_copy_that_their_script_writes():
    found = options(json.loads('{"n_gpu": "1,", "max_len": 64, "learning_rate": "1e-4"}'), USER)
    assert (found["task"], found["tokens_per_sample"], found["lr"]) == ("speech_span_qa", 64, [1e-4])


@pytest.mark.parametrize(("key", "message"), [("max_lne", "Did you mean max_len?"), ("optim", "is not supported")])
def test_a_refusal_names_the_line(key, message):
    error = refusal("train", USER, "--config", write_config(f"{FILE}  {key}: 5\n"))
    assert f"line 16: Trainer.{key} " in error
    assert message in error
