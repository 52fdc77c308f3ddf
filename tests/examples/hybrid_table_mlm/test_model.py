"""The model against transformers, and the loss against a plain version of its description."""

import collections
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import lmkit
from lmkit.data.datasets.base import make_batch
from lmkit.distributed.device import HOST
from support import randomise, run, same_weights, saved, spawn
from support.tables import PLUGIN, table_files, write_lines

plugin = lmkit.import_user_dir(PLUGIN)
USER = f"--user-dir {PLUGIN}"
TASK = f"{USER} --task hybrid_table_mlm"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz0123456789.,?"]
TOKENS += [f"##{token}" for token in TOKENS[5:]]


def pretrained(kind, **options):
    """A random Hugging Face model with a WordPiece vocabulary."""
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(TOKENS), **SIZES, **options)
    model = randomise(transformers.AutoModelForMaskedLM.from_config(config)).eval()
    model.save_pretrained("start")
    Path("start/vocab.txt").write_text("\n".join(TOKENS))
    named = "TapasTokenizer" if kind == "tapas" else "BertTokenizer"
    Path("start/tokenizer_config.json").write_text(f'{{"tokenizer_class": "{named}"}}')
    run("preprocess", TASK, table_files(), "--valid-share 0.3 --destdir data --tokenizer start")
    return model.base_model


def batch_of(task, count=12):
    return HOST.put(make_batch(task.load_dataset(lmkit.Split("train")), np.arange(count), 1, 1))


def data_task(**options):
    return plugin.pretraining.HybridTableTask.setup(plugin.pretraining.HybridConfig(data="data", **options))


def agree(ours, theirs, inputs, **more):
    real = torch.arange(inputs["src_tokens"].size(1)) < inputs["src_lengths"][:, None]
    expected = theirs(input_ids=inputs["src_tokens"], attention_mask=real, **more).last_hidden_state
    torch.testing.assert_close(ours(**inputs, features_only=True)[0][real], expected[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("resets", [False, True])
def test_the_encoder_equals_tapas_coming_in_and_going_out(resets):
    theirs = pretrained("tapas", reset_position_index_per_cell=resets)
    inputs = batch_of(data_task())["net_input"]
    known = inputs | {"src_tokens": inputs["src_tokens"].clamp(max=len(TOKENS) - 1)}
    agree(lmkit.load("start").model, theirs, known, token_type_ids=inputs["src_types"])
    run("train data --finetune-from-model start --max-update 2 --lr 0.1", TASK)
    run("convert checkpoints/checkpoint_last.pt out --to huggingface", USER)
    exported = transformers.TapasForMaskedLM.from_pretrained("out").tapas
    agree(lmkit.load("checkpoints/checkpoint_last.pt").model, exported, inputs, token_type_ids=inputs["src_types"])


@pytest.mark.parametrize(("kind", "options"), [("bert", {}), ("roberta", {"type_vocab_size": 1, "pad_token_id": 0})])
def test_a_text_model_starts_undisturbed_and_goes_out_as_tapas(kind, options):
    theirs = pretrained(kind, max_position_embeddings=514, **options)
    run("train data --finetune-from-model start --max-update 1 --lr 0 --save-dir still", TASK)
    inputs = batch_of(data_task())["net_input"]
    known = inputs | {"src_tokens": inputs["src_tokens"].clamp(1, len(TOKENS) - 1)}
    segments = inputs["src_types"][..., 0] * (kind == "bert")
    agree(lmkit.load("still/checkpoint_last.pt").model, theirs, known, token_type_ids=segments)
    run("train data --finetune-from-model start --max-update 2 --lr 0.1", TASK)
    run("convert checkpoints/checkpoint_last.pt out --to huggingface", USER)
    exported = transformers.TapasModel.from_pretrained("out")
    agree(lmkit.load("checkpoints/checkpoint_last.pt").model, exported, inputs, token_type_ids=inputs["src_types"])


def plain_losses(model, batch, all_targets, pooling):
    terms = collections.defaultdict(list)
    for row, length in enumerate(batch["net_input"]["src_lengths"].tolist()):
        tokens, types = (batch["net_input"][key][row, :length] for key in ("src_tokens", "src_types"))
        h = model(tokens[None], src_types=types[None], features_only=True)[0][0]
        log_probs = model(tokens[None], src_types=types[None])[0][0].log_softmax(1)
        terms["mlm"] += [-log_probs[n, t] for n, t in enumerate(batch["target"][row].tolist()) if t != lmkit.IGNORE]
        candidates = [0, *(n for n in range(length) if types[n, 0] == 1 and tokens[n] != 2)]
        cells = collections.defaultdict(list)
        for n in (n for n in candidates if types[n, 1]):
            cells[int(types[n, 2]), int(types[n, 1])].append(n)
        for number, first, last, is_main in (answer for answer in batch["answers"][row].tolist() if answer[0]):
            q = h[batch["questions"][row, number - 1, 0]]
            score = {name: h @ (head.weight @ q) for name, head in model.heads.items()}
            for name, place in (("start", first), ("end", last)) if is_main or all_targets else ():
                terms[name].append(score[name][candidates].logsumexp(0) - score[name][place])
            if pooling != "none" and is_main and (not first or types[first, 1]):
                for axis, name in enumerate(("row", "column")):
                    by_line = collections.defaultdict(list)
                    for cell, places in cells.items():
                        by_line[cell[axis]].append(float(score[name][places].mean()))
                    lines = {k: {"mean": statistics.mean, "max": max}[pooling](v) for k, v in by_line.items()}
                    wanted = lines[int(types[first, 2 - axis])] if first else float(score[name][0])
                    terms[name].append(torch.tensor([float(score[name][0]), *lines.values()]).logsumexp(0) - wanted)
    return terms


@pytest.mark.parametrize("all_targets", [False, True])
@pytest.mark.parametrize("pooling", ["mean", "max", "none"])
@torch.no_grad()
def test_the_loss_equals_its_description(all_targets, pooling):
    run("preprocess", TASK, table_files(), "--destdir data")
    task = data_task(all_targets=all_targets, row_column_loss=pooling, random_token_prob=0)
    cfg = plugin.model.TableEncoderConfig("bert", 1, 16, 24, 2)
    model, batch = randomise(plugin.model.TableEncoder(cfg, task)).eval(), batch_of(task, 40)
    criterion = plugin.criterion.HybridTableCriterion(None, task)
    losses, expected = criterion(model, batch).losses, plain_losses(model, batch, all_targets, pooling)
    assert {name: len(terms) for name, terms in expected.items()} == criterion.counts(batch)
    assert losses.keys() == expected.keys()
    for name, (total, count) in losses.items():
        assert float(total / count) == pytest.approx(float(sum(expected[name]) / len(expected[name])), abs=1e-5)
    assert (len(expected["start"]) > (batch["answers"][..., 3] > 0).sum()) == all_targets


def test_accuracies_count_answerable_and_unanswerable_questions_apart():
    scores = {name: torch.zeros(1, 3, 6) for name in ("start", "end")}
    for question, (first, last) in enumerate([(4, 5), (2, 3), (0, 0)]):
        scores["start"][0, question, first] = scores["end"][0, question, last] = 9
    answers = torch.tensor([[[1, 2, 2, 1], [1, 4, 5, 0], [2, 2, 2, 1], [3, 0, 0, 1]]])
    batch = {"answers": answers, "net_input": {"src_types": torch.zeros(1, 6, 7)}}
    found = plugin.criterion._accuracies(
        scores, torch.tensor([[0, 0, 1, 1, 1, 1]]), plugin.criterion._Answers.of(batch)
    )
    assert {name: float(total / count) for name, (total, count) in found.items()} == {
        "span_accuracy": 50,
        "no_answer_accuracy": 100,
    }


def test_it_learns_resumes_with_workers_and_hands_its_span_head_on():
    run("preprocess", TASK, table_files(count=10), "--valid-share 0.2 --destdir data")
    flags = f"train data {TASK} --encoder-embed-dim 32 --lr 0.005 --lr-scheduler fixed --log-format json --max-update"
    run(flags, "6 --save-dir whole")
    run(flags, "3")
    spawn(flags, "6 --num-workers 1")
    assert same_weights("whole", "checkpoints")
    rows = run(flags, "150 --no-epoch-checkpoints").rows("valid")
    assert {f"{name}_loss" for name in ("start", "end", "mlm", "row", "column")} < rows[-1].keys()
    assert rows[-1]["span_accuracy"] > rows[0]["span_accuracy"] + 15

    question = {"question": "who was born", "context": "it is a town", "answers": [{"text": "town", "answer_start": 8}]}
    files = ["--trainpref", write_lines("qa.jsonl", [question]), "--validpref qa.jsonl"]
    run("preprocess --task span_qa --destdir qa --tokenizer data", *files)
    tune = f"train qa {USER} --task span_qa --finetune-from-model checkpoints/checkpoint_last.pt --few-shot 1 --lr 0"
    run(tune, "--save-dir kept")
    run(tune, "--save-dir anew --new-span-head")
    before, kept, anew = (saved(name)["model"]["heads.start.weight"] for name in ("checkpoints", "kept", "anew"))
    assert torch.equal(before, kept)
    assert not torch.allclose(before, anew)
    assert run("predict qa.jsonl --path kept/checkpoint_last.pt", USER).rows()[0]["answer"] in question["context"]
    run("convert kept/checkpoint_last.pt out --to huggingface", USER)


def test_the_recipe_runs():
    run("preprocess", TASK, table_files(), "--valid-share 0.3 --destdir data")
    small = "--encoder-layers 1 --encoder-embed-dim 16 --max-update 1 --log-format json"
    assert "row_loss" in run("train data", USER, "--config", PLUGIN / "reasonbert.yaml", small).rows()[-1]
