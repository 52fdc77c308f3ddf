import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from benchmarks.cues import write_cues
from support import refusal, run
from support.speech import PLUGIN, TASK, USER

plugin = lmkit.import_user_dir(PLUGIN)


def test_the_expected_f1_is_the_sum_over_all_possible_answers():
    units, longest = 7, 4
    spans = [(first, size) for first, size in itertools.product(range(units), range(longest)) if first + size < units]
    probabilities = torch.zeros(1, units, longest)
    for span, value in zip(spans, np.random.default_rng(0).dirichlet(np.ones(len(spans))), strict=True):
        probabilities[0][span] = value
    found = plugin.overlap.expected_f1(probabilities)[0]
    for first, size in spans:
        f1 = {
            (a, n): plugin.timing.interval_scores((first, first + size + 1), [(a, a + n + 1)])[0] / 100
            for a, n in spans
        }
        assert found[first, size] == pytest.approx(sum(float(probabilities[0][span]) * f1[span] for span in spans))
        as_target = plugin.overlap.span_f1(torch.tensor([[first, first + size]]), units, longest)[0]
        assert [float(as_target[span]) for span in spans] == pytest.approx(list(f1.values()))


def test_an_alignment_survives_a_dropped_unit_and_a_similar_one():
    centroids = np.eye(12, dtype=np.float32)
    centroids[11] = centroids[3] + 0.1 * centroids[11]
    question, passage = [0, 1, 2, 3, 4, 5], [7, 8, 0, 1, 11, 4, 5, 9, 10, 8, 7]
    tokens = torch.tensor([question + passage]) + plugin.store.FIRST_UNIT
    in_passage = torch.arange(tokens.size(1))[None] >= len(question)

    def best_ending(centroids):
        gains = plugin.alignment.unit_gains(17, centroids)
        features = plugin.alignment.match_features(gains, tokens, ~in_passage[:, : len(question)], in_passage)
        assert not features[~in_passage].any()
        score, place = features[0, len(question) :, 0].expm1().max(0)
        return float(score), int(place)

    assert best_ending(centroids) == (pytest.approx(5 * 0.45 - 0.15, abs=0.01), 6)
    assert best_ending(None) == (pytest.approx(4 * 0.45 - 0.55 - 0.15), 6)


def write_echoes(split, count, seed):
    """DUAL's files, in which a question repeats the 8 units before its answer."""
    write_cues(Path("dual"), split, [96] * count, seed)
    folder = Path(f"dual/{split}-hubert-128-22")
    for number, line in enumerate(Path(f"dual/{split}_code_answer.csv").read_text().splitlines()[1:]):
        _, passage, first, *_ = line.split(",")
        units = np.loadtxt(folder / f"context-{passage}.code", int)
        np.savetxt(folder / f"question-{number}.code", units[max(int(first) - 8, 0) : int(first)], "%d")


def test_the_recipe_finds_answers_by_matching_and_across_windows():
    write_echoes("train", 40, seed=0)
    write_echoes("dev", 10, seed=1)
    run("preprocess --dual-dir dual --destdir units", TASK)
    flags = "--encoder-layers 4 --max-answer-length 16 --tokens-per-sample 80 --doc-stride 24 --max-epoch 4"
    recipe = f"--config {PLUGIN / 'small_data.yaml'} --validate-interval 4 --save-interval 4 --log-format json"
    assert run("train units", USER, recipe, flags).rows()[-1]["frame_f1"] > 65

    names = Path("dual/dev-hash2question.json")
    asked = json.loads(names.read_text())
    names.write_text(json.dumps(dict(zip(asked, reversed(asked.values()), strict=True))))
    run("preprocess --dual-dir dual --destdir shuffled", TASK)
    validate = "validate shuffled --path checkpoints/checkpoint_last.pt --log-format json"
    assert run(validate, USER).rows()[-1]["frame_f1"] < 30

    more = "--finetune-from-model checkpoints/checkpoint_last.pt --max-update 1 --save-dir more --log-format json"
    assert run("train units", TASK, more).rows()[-1]["frame_f1"] > 65
    assert "only for --task speech_span_qa" in refusal(
        "train units --task masked_lm --arch unit_matcher --save-dir other", USER
    )
