import json
import subprocess
import sys
from pathlib import Path

import pytest

from lmkit.cli import COMMANDS
from support import FAIRSEQ, TINY, fairseq, make_data, prose, refusal, run, saved, spawn


@pytest.mark.parametrize("command", [*(f"{name} --help" for name in COMMANDS), "preprocess --trainpref a.txt"])
def test_help_and_preprocessing_do_not_import_torch(command):
    Path("a.txt").write_text("a\n")
    program = f"import sys, lmkit.cli; sys.exit(lmkit.cli.main({command.split()}) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "usage: lmkit-" in done.stdout or "--help" not in command


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_installed_and_a_mistake_exits_2(command):
    done = subprocess.run([Path(sys.executable).with_name(f"lmkit-{command}"), "--nonsense"], capture_output=True)
    assert (done.returncode, done.stdout, b"Traceback" in done.stderr) == (2, b"", False)


def test_validate_repeats_the_trainings_last_validation(trained):
    last = json.loads((trained / "stdout.jsonl").read_text().splitlines()[-1])
    (row,) = run("validate", trained / "data", "--log-format json --cpu --path", trained / "checkpoint_last.pt").rows()
    assert (row["split"], row["loss"], row["num_updates"]) == ("valid", last["loss"], 400)


def test_validate_takes_other_batches_splits_and_options(trained):
    command = ("validate", trained / "data", "--log-format json --cpu --path", trained / "checkpoint_last.pt")
    usual = run(*command).rows()[0]
    rows = run(*command, "--batch-size 3 --valid-subset valid,train").rows()
    assert [row["split"] for row in rows] == ["valid", "train"]
    assert rows[0]["loss"] == pytest.approx(usual["loss"], rel=1e-4)
    assert run(*command, "--model-overrides \"{'mask_prob': 0.7}\"").rows()[0]["sample_size"] > 2 * usual["sample_size"]
    assert "--encoder-attention-heads is 2 there and 4 here" in refusal(*command, "--encoder-attention-heads 4")


def test_validate_refuses_data_with_another_dictionary(trained, data):
    assert "dictionary differs" in refusal("validate", data, "--path", trained / "checkpoint_last.pt")


def test_inspect(trained):
    (folder,) = run("inspect --log-format json", trained / "data").rows()
    assert (folder["tokenizer"], folder["splits"]["train"]["sequences"]) == ("sentencepiece", 600)
    (model,) = run("inspect --log-format json", trained / "checkpoint_last.pt").rows()
    assert (model["architecture"], model["updates"]) == ("masked_small", 400)


def test_inspect_shows_samples_as_the_model_gets_them():
    make_data("data", "a \x1b[2J\n")
    shown = run("inspect data --task masked_lm --mask-prob 1 --leave-unmasked-prob 0 --random-token-prob 0").out
    assert "[<mask>→<s>] [<mask>→a] [<mask>→\\x1b[2J] [<mask>→</s>]" in shown


def test_a_sweep_gives_each_job_a_folder_and_keeps_the_directory(data):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/tiny.yaml").write_text("encoder_layers: 1\nencoder_embed_dim: 16\n")
    Path("conf/base.yaml").write_text(
        "defaults:\n  - model: tiny\ntask: {_name: masked_lm, data: '???'}\n"
        "checkpoint:\n  save_dir: runs/${model.encoder_embed_dim}\n"
    )
    command = "hydra-train --config-dir conf --config-name base optimization.max_update=1"
    assert "task.data=..." in refusal(command)
    assert "--multirun" in refusal(command, f"task.data={data} common.seed=1,2")
    run(command, f"-m task.data={data} common.seed=1,2")
    configs = [saved(f"runs/16/common.seed={seed}")["config"] for seed in (1, 2)]
    assert [(config["common"]["seed"], config["model"]["encoder_layers"]) for config in configs] == [(1, 1), (2, 1)]


@pytest.mark.fairseq
def test_fairseqs_roberta_recipe_runs_with_only_sizes_overridden(data):
    (folder,) = FAIRSEQ.glob("lib/python3.10/site-packages/fairseq/examples/roberta/config/pretraining")
    sizes = "model.encoder_layers=1 model.encoder_embed_dim=24 model.encoder_ffn_embed_dim=32 optimization.max_update=2"
    result = spawn("hydra-train -m --config-dir", folder, f"--config-name base task.data={data}", sizes)
    assert (result.rows()[-1]["split"], result.rows()[-1]["lr"]) == ("valid", pytest.approx(2 * 0.0005 / 10000))
    config = saved("checkpoints")["config"]
    assert (config["optimizer"]["adam_betas"], config["optimization"]["update_freq"]) == ([0.9, 0.98], [16])
    run("train", data, "--config", folder / "base.yaml", TINY, "--max-update 1 --save-dir other")


@pytest.mark.fairseq
def test_each_toolkit_trains_on_the_others_data():
    make_data("ours", prose(60), flags="--tokenizer sentencepiece --vocab-size 80")
    flags = f"--task masked_lm --criterion masked_lm --arch roberta {TINY} --encoder-attention-heads 2 "
    flags += "--optimizer adam --lr 0.001 --max-update 3 --no-save --num-workers 0"
    assert '"valid_num_updates": "3"' in fairseq("fairseq-train", "ours", flags)
    fairseq(
        "fairseq-preprocess", "--only-source --trainpref ours.train.txt --validpref ours.valid.txt --destdir theirs"
    )
    assert run("train theirs", flags).rows("valid")[-1]["num_updates"] == 3


def test_predict_gives_a_row_for_each_line_of_a_language_model(trained, causal):
    Path("lines.txt").write_text("the bee makes <mask> .\n\n")
    first, blank = run("predict lines.txt --path", trained / "checkpoint_last.pt").rows()
    assert (first["masks"][0][0]["token"], blank) == ("honey", {"line": 2, "text": "", "masks": []})
    Path("lines.txt").write_text("the bee makes honey .\nhoney the makes bee .\n")
    likely, unlikely = run("predict lines.txt --path", causal).rows()
    assert likely["log_probability"] > unlikely["log_probability"] + 10
    Path("lines.jsonl").write_text('{"body": "the bee makes honey ."}')
    assert run("predict lines.jsonl --json-key body --path", causal).rows() == [likely]
    assert "at most 4" in refusal("predict lines.txt --model-overrides \"{'tokens_per_sample': 4}\" --path", causal)
    Path("lines.txt").write_text("the\n" + "the " * 40)
    assert "lines.txt, line 2" in refusal("predict lines.txt --output out.jsonl --path", causal)
    assert not Path("out.jsonl").exists()


def test_a_path_that_the_system_refuses_is_a_mistake_too():
    assert "too long" in refusal("inspect", "x" * 5000)
