"""The authors' layout, and the task on units."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import lmkit
from benchmarks.cues import write_cues
from support import make_data, random_model, refusal, run, saved
from support.speech import PLUGIN, TASK, USER

plugin = lmkit.import_user_dir(PLUGIN)
PREPROCESS = f"preprocess {TASK} --dual-dir dual --destdir data"
HEADER = ",hash,context_id,code_start,code_end,new_start,new_end\n"


def write(files):
    for name, text in files.items():
        Path("dual", name).parent.mkdir(parents=True, exist_ok=True)
        Path("dual", name).write_text(text)


def dev(rows, questions, **units):
    files = {"dev_code_answer.csv": HEADER + rows, "dev-hash2question.json": json.dumps(questions)}
    write(files | {f"dev-hubert-128-22/{name}": text for name, text in units.items()})


def test_the_layout_as_it_is():
    units = {"context-12_3.code": "1.700000000000000000e+01\n0\n127 3", "context-12_3.cnt": "5 5 5 5", "q.code": "9"}
    dev("0,007,12_3,0,1,0.10,0.30\n1,007,12_3,-1,0,0.0,0.05\n2,b,12_3,2,3,,\n", {"007": "q", "b": "q"}, **units)
    test = {f"test-hubert-128-22/x-1-{name}": "4" for name in ("c.code", "c.cnt", "q.code")}
    write(test | {"test_squad_code_answer.csv": "name_id,new_start,new_end\nx-1-0,0,0.08\nx-1-1,0.02,0.06\n"})
    run(PREPROCESS)
    task = plugin.task.SpeechSpanQATask.setup(plugin.task.SpeechSpanQAConfig(data="data"))
    windows = task.load_dataset(lmkit.Split("valid"))
    item = windows.item(0, None)
    assert (item["src_tokens"].tolist(), item["target"].tolist()) == ([0, 14, 2, 2, 22, 5, 132, 8, 2], [5, 6])
    rows = task.results(lmkit.Split("valid"), {0: lmkit.Span(0, 1, 2, 0, 0), 1: lmkit.Span(1, 2, 3, 0, 0)})
    assert [(row["id"], row["answers"], row["aos"]) for row in rows] == [
        ("007", [[0.1, 0.3], [0, 0.05]], pytest.approx(100)),
        ("b", [[0.2, 0.4]], pytest.approx(100)),
    ]
    assert len(task.load_dataset(lmkit.Split("test"))) == 1


def test_every_fault_is_named_in_one_pass():
    passages = {"ok": "1 2", "empty": "", "unequal": "1 2 3", "words": "1 x", "large": "1 128"}
    units = {f"context-{name}.code": text for name, text in passages.items()} | {"q.code": "1"}
    units |= {f"context-{name}.cnt": "5 5" for name in (*passages, "absent")}
    rows = "".join(f"0,{name},{name},0,0,0,0.1\n" for name in (*passages, "absent"))
    rows += "0,stray,ok,0,0,0,0.1\n0,late,ok,0,0,5,6\n0,mute,ok,0,0,0,0.1\n"
    dev(rows, dict.fromkeys((*passages, "absent", "late"), "q") | {"mute": "unsaid"}, **units)
    message = refusal(PREPROCESS)
    wanted = [f"context-{name}.code" for name in ("empty", "unequal", "words", "large", "absent")]
    assert [part for part in (*wanted, "line 8: stray", "line 9 (late)", "unsaid.code") if part not in message] == []
    assert "valid: 1 questions" in run(PREPROCESS, "--bad-records skip").err


@pytest.fixture
def cues():
    write_cues(Path("dual"), "train", [64] * 4, seed=1)
    write_cues(Path("dual"), "dev", [9000], seed=2)
    run(PREPROCESS)


def test_windows_reach_every_answer_of_a_long_passage(cues):
    task = plugin.task.SpeechSpanQATask.setup(plugin.task.SpeechSpanQAConfig(data="data", tokens_per_sample=4096))
    windows = task.load_dataset(lmkit.Split("valid"))
    items = [windows.item(index, None) for index in range(len(windows))]
    spans = {n: lmkit.Span(i["example"], *(i["target"] + i["shift"]), i["target"][0], 0) for n, i in enumerate(items)}
    assert (windows.max_size(), task.spans(lmkit.Split("valid"))[:, 1].max() > 4096) == (4096, True)
    assert task.evaluate(lmkit.Split("valid"), spans) == pytest.approx({"frame_f1": 100, "aos": 100})


def test_decoding_weighs_the_end_more_than_the_start():
    logits = torch.zeros(1, 9, 2)
    logits[0, 6, 0], logits[0, 2, 1] = 5, 4  # the best start comes after the best end
    criterion, allowed = (
        plugin.criterion.SpeechSpanCriterion(plugin.criterion.SpeechSpanConfig(), None),
        torch.ones(1, 9) > 0,
    )
    assert lmkit.decode_spans(logits, allowed, 9)[0].item() == 6
    assert lmkit.decode_spans(criterion.decoding_scores(logits, allowed), allowed, 9)[1].item() == 2


def test_units_take_a_text_models_embeddings_and_make_it_long(cues):
    make_data("text", " ".join(f"w{n}" for n in range(200)))
    text = random_model("text", "--task masked_lm --arch roberta")
    run(f"train data {TASK} --finetune-from-model {text} --lr 0 --max-update 1 --disable-validation")
    before, after = (saved(path)["model"]["stack.embeddings.tokens.weight"] for path in (text, "checkpoints"))
    assert torch.equal(after[np.r_[:4, 5:133]], before[np.r_[:4, 5:133]])
    model = lmkit.load("checkpoints/checkpoint_last.pt").cfg.model
    assert (model.max_positions, model.global_tokens, model.attention_window) == (4096, True, 256)


def test_masked_pretraining_on_units_then_the_authors_recipe(cues):
    run("train data --task masked_lm --arch longformer_small --max-update 1 --save-dir units --disable-validation")
    tune = "--finetune-from-model units/checkpoint_last.pt --max-update 1 --log-format json"
    result = run("train data", USER, "--config", PLUGIN / "dual.yaml", tune)
    assert {"frame_f1", "aos"} < result.rows()[-1].keys()
    assert "Added, at random: token_classifier" in result.err
    soundfile.write("a.wav", np.sin(np.arange(8000)), 8000)
    assert "Give --centroids" in refusal("predict a.wav --question a.wav --path checkpoints/checkpoint_best.pt", USER)
    run("convert checkpoints/checkpoint_best.pt out --to huggingface", USER)
