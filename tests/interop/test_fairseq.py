import argparse
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

import lmkit
from support import REFERENCE, fairseq, make_data, prose, random_model, reference_cases, refusal, run, spawn

CHECKPOINTS = REFERENCE / "checkpoints"
IDS = [2, 5, 9, 6, 7, 11, 2, 4, 8]

# Loads each checkpoint as fairseq's users do, and prints its log-probabilities.
SCORE = f"""
import json, sys, torch
from fairseq import checkpoint_utils
found = []
for path in sys.argv[2:]:
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([path], arg_overrides={{"data": sys.argv[1]}})
    found.append(model.eval()(torch.tensor([{IDS}]))[0][0].log_softmax(-1).tolist())
print(json.dumps(found))
"""
# Builds a model from each command line as fairseq-train does, randomises it and saves it.
BUILD = f"""
import json, shlex, sys, torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf
found = []
for number, line in enumerate(sys.argv[1:]):
    words = shlex.split(line)
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), words))
    model = tasks.setup_task(cfg.task).build_model(cfg.model).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    saved = cfg if number % 2 else OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    torch.save({{"cfg": saved, "model": model.state_dict()}}, f"{{number}}.pt")
    found.append(model(torch.tensor([{IDS}]))[0][0].log_softmax(-1).tolist())
print(json.dumps(found))
"""
LM = "--task language_modeling --decoder-layers 2 --decoder-embed-dim 16 --decoder-attention-heads 4 --arch "
MLM = "--task masked_lm --encoder-layers 2 --encoder-embed-dim 16 --encoder-attention-heads 4 --arch "
PLAIN = "transformer_lm --decoder-input-dim 16 --decoder-output-dim 16"
COMBINATIONS = [
    LM + PLAIN,
    LM + "transformer_lm --decoder-input-dim 8 --decoder-output-dim 12 --activation-fn tanh",
    LM + "transformer_lm --share-decoder-input-output-embed --decoder-normalize-before --layernorm-embedding",
    LM + PLAIN + " --decoder-learned-pos --no-scale-embedding --activation-fn gelu_accurate",
    LM + PLAIN + " --decoder-normalize-before --no-decoder-final-norm --no-token-positional-embeddings",
    LM + "transformer_lm_gpt --activation-fn linear",
    LM + "transformer_lm_gpt3_small",
    MLM + "roberta --untie-weights-roberta --activation-fn relu",
    MLM + "roberta_prenorm",
    MLM + "roberta --encoder-normalize-before --max-positions 40 --tokens-per-sample 20",
]


def fairseq_results(program, *arguments):
    Path("program.py").write_text(program)
    return list(map(torch.tensor, json.loads(fairseq("python", "program.py", *map(Path, arguments)).splitlines()[-1])))


@pytest.mark.parametrize("name", ["roberta", "transformer_lm"])
def test_fairseqs_checkpoints_give_its_log_probabilities(name):
    model = lmkit.load(CHECKPOINTS / name / "checkpoint_last.pt")
    for case in reference_cases(f"checkpoints/{name}/log_probs.json"):
        assert [model.dictionary[index] for index in case["ids"]] == case["text"].split()
        torch.testing.assert_close(model.log_probs(case["ids"]), torch.tensor(case["log_probs"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", reference_cases("checkpoints/transformer_lm/eval_lm.json"))
def test_fairseqs_checkpoint_gives_the_figures_of_fairseq_eval_lm(case):
    shutil.copytree(CHECKPOINTS, ".", dirs_exist_ok=True)
    row = run("eval-lm", case["flags"], "--log-format json").rows()[-1]
    assert (row["tokens"], round(row["ppl"], 2)) == (case["tokens"], case["perplexity"])
    assert row["loss"] == pytest.approx(case["loss"], abs=1e-4)


def test_a_checkpoint_far_from_its_dictionary_works_on_ids_and_on_its_data(data):
    shutil.copyfile(CHECKPOINTS / "roberta/checkpoint_last.pt", "alone.pt")
    case = reference_cases("checkpoints/roberta/log_probs.json")[0]
    expected = torch.tensor(case["log_probs"])
    symbols = expected.shape[1]
    torch.testing.assert_close(lmkit.load("alone.pt").log_probs(case["ids"]), expected, atol=1e-4, rtol=0)
    assert lmkit.load("alone.pt", data=CHECKPOINTS / "data").decode(case["ids"][1:3]) == "the baker"
    loss = run("validate", CHECKPOINTS / "data", "--path alone.pt --log-format json").rows()[0]["loss"]
    assert loss < math.log2(symbols) - 1  # clearly better than guessing
    assert f"{symbols} symbols" in refusal("validate", data, "--path alone.pt")


def test_the_format_of_2019_with_its_old_names():
    path = CHECKPOINTS / "roberta/checkpoint_last.pt"
    with torch.serialization.safe_globals([argparse.Namespace]):
        content = torch.load(path, weights_only=True)
    old = {}
    for name, weight in content["model"].items():
        if "q_proj" in name:
            weight = torch.cat([content["model"][name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if not re.search("[kv]_proj", name):
            old[
                "decoder." + name[8:].replace("q_proj.", "in_proj_").replace("layernorm_embedding", "emb_layer_norm")
            ] = weight
    torch.save({"args": content["cfg"]["model"], "model": old}, "old.pt", _use_new_zipfile_serialization=False)
    assert torch.equal(lmkit.load("old.pt").log_probs(IDS), lmkit.load(path).log_probs(IDS))


@pytest.mark.fairseq
def test_combinations_of_flags_come_in_and_go_out(data):
    expected = fairseq_results(BUILD, *(f"{data} {flags}" for flags in COMBINATIONS))
    for number, theirs in enumerate(expected):
        torch.testing.assert_close(lmkit.load(f"{number}.pt").log_probs(IDS), theirs, atol=1e-4, rtol=0)
        run(f"convert {number}.pt out{number} --to fairseq")
    again = fairseq_results(SCORE, "out0", *(f"out{number}/model.pt" for number in range(len(expected))))
    torch.testing.assert_close(again, expected, atol=1e-5, rtol=0)


@pytest.mark.fairseq
def test_fairseq_evaluates_a_gpt2_from_here():
    make_data("data", prose(60), flags="--tokenizer sentencepiece --vocab-size 70")
    run("convert", random_model("data", "--task language_modeling --arch gpt2"), "exported.pt --to fairseq")
    flags = "data --path exported.pt --gen-subset valid --tokens-per-sample 32 --batch-size 4 --cpu"
    theirs = float(re.search(r"Loss \(base 2\): ([\d.]+)", fairseq("fairseq-eval-lm", flags))[1])
    assert run("eval-lm", flags, "--log-format json").rows()[0]["loss"] == pytest.approx(theirs, abs=2e-4)
    assert lmkit.load("exported.pt").encode("the cat").tolist() == lmkit.load("random.pt").encode("the cat").tolist()


@pytest.mark.fairseq
@pytest.mark.parametrize(
    "model",
    [
        LM + "transformer_lm_gpt --share-decoder-input-output-embed",
        # Every token is a target and none is hidden, so that the toolkits' different masks do not matter.
        MLM + "roberta --criterion masked_lm --mask-prob 0.9999999 --leave-unmasked-prob 1 --random-token-prob 0",
    ],
)
def test_twenty_updates_follow_fairseqs_losses(data, model):
    flags = (  # the whole corpus is one batch, so that its order does not matter either
        f"{data} {model} --tokens-per-sample 32 --batch-size 64 --required-batch-size-multiple 1 --dropout 0 "
        "--attention-dropout 0 --optimizer adam --adam-eps 1e-6 --weight-decay 0.1 --clip-norm 0.5 --lr 0.01 --cpu "
        "--lr-scheduler inverse_sqrt --warmup-updates 5 --log-format json --log-interval 1 --num-workers 0 "
        "--disable-validation"
    )
    run("train", flags, "--max-update 1 --save-dir start")
    run("convert start/checkpoint_last.pt start.pt --to fairseq")
    flags += " --finetune-from-model start.pt --max-update 20 --no-save"
    theirs = [float(loss) for loss in re.findall(r'"loss": "([\d.]+)"', fairseq("fairseq-train", flags))][:20]
    assert theirs[-1] < theirs[0] - 0.5
    assert [row["loss"] for row in run("train", flags).rows("train")] == pytest.approx(theirs, abs=1.5e-3)


def test_what_fairseq_lacks_is_named(data):
    assert "--family qwen3" in refusal("convert", random_model(data, "--task language_modeling"), "out --to fairseq")


def test_what_lmkit_lacks_is_named():
    torch.save({"cfg": {"model": {"_name": "transformer_lm", "adaptive_input": True}, "task": {}}, "model": {}}, "a.pt")
    assert "--adaptive-input" in run("inspect a.pt").err
    torch.save({"args": argparse.Namespace(arch="fconv_iwslt_de_en"), "model": {}}, "b.pt")
    assert "fconv_iwslt_de_en" in run("inspect b.pt").err


def test_a_plugin_registers_a_format(trained):
    Path("plugin.py").write_text(
        "import lmkit\n"
        "@lmkit.register_converter('shapes')\n"
        "class Shapes(lmkit.Converter):\n"
        "    @classmethod\n"
        "    def write(cls, loaded, folder):\n"
        "        (folder / 'shapes.txt').write_text(str(loaded.model.head.weight.shape))\n"
    )
    spawn("convert", trained / "checkpoint_last.pt", "out --to shapes --user-dir plugin.py")
    assert Path("out/shapes.txt").read_text().endswith(", 48])")
