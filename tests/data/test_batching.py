import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.datasets.base import pad_rows
from lmkit.data.loading import batching
from lmkit.data.loading.batching import Limits, Position, batch_by_size, epoch_batches
from lmkit.data.randomness import permuted
from support import fairseq, reference_cases


class Sized(lmkit.Dataset):
    def __init__(self, count):
        self.lengths = np.random.default_rng(0).integers(1, 40, count)

    def __len__(self):
        return len(self.lengths)

    def sizes(self, indices):
        return self.lengths[indices]


def batches(indices, sizes, *limits):
    indices = np.array(indices, np.int64)
    return [batch.tolist() for batch in batch_by_size(indices, np.array(sizes)[indices], Limits(*limits))]


def test_batches_are_those_that_fairseq_made():
    for case in reference_cases("batching/batches.json"):
        assert batches(case["indices"], case["sizes"], *case["limits"]) == case["batches"]


@pytest.mark.fairseq
def test_batches_are_real_fairseqs_on_random_inputs():
    rng, cases = np.random.default_rng(0), []
    for _ in range(3000):
        sizes = rng.integers(1, 30, rng.integers(1, 60))
        sizes = [sizes, np.sort(sizes), np.sort(sizes)[::-1]][rng.integers(3)]
        limits = [[None, int(rng.integers(30, 300))][int(rng.random() < 0.8)], [None, 1, 5, 12][rng.integers(4)]]
        cases.append([sizes.tolist(), *limits, int(rng.choice([1, 2, 3, 8]))])
    Path("cases.json").write_text(json.dumps(cases))
    Path("batch.py").write_text(
        "import json, numpy\nfrom fairseq.data.data_utils import batch_by_size\n"
        "print(json.dumps([[b.tolist() for b in batch_by_size(numpy.arange(len(s)), s.__getitem__, None, *limits)]"
        " for s, *limits in json.load(open('cases.json'))]))"
    )
    expected = json.loads(fairseq("python", "batch.py").splitlines()[-1])
    for (sizes, *limits), theirs in zip(cases, expected, strict=True):
        assert batches(range(len(sizes)), sizes, *limits) == theirs, (sizes, limits)


@pytest.mark.parametrize("size", [1, 2, 17, 256, 1000])
def test_an_epochs_order_is_a_permutation(size):
    assert sorted(permuted(np.arange(size), size, 1, 1)) == list(range(size))


def test_the_order_changes_with_seed_and_epoch():
    orders = {tuple(permuted(np.arange(50), 50, seed, epoch)) for seed in (1, 2) for epoch in (1, 2)}
    assert len(orders) == 4


LIMITS = [Limits(max_sentences=7), Limits(max_tokens=100), Limits(150, 6, 4)]


@pytest.mark.parametrize(("before", "after"), list(itertools.product(LIMITS, LIMITS)))
def test_any_limits_go_on_from_any_position_without_losing_or_repeating_a_sample(before, after, monkeypatch):
    monkeypatch.setattr(batching, "WINDOW", 64)
    dataset = Sized(300)
    whole = list(epoch_batches(dataset, before, Position(3)))
    for stop in range(1, len(whole) + 1, 4):
        position = Position.from_state_dict(whole[stop - 1][1].state_dict())
        rest = [batch.tolist() for batch, _ in epoch_batches(dataset, after, position)]
        done = [batch.tolist() for batch, _ in whole[:stop]]
        assert sorted(itertools.chain(*done, *rest)) == list(range(300))
        if before == after:
            assert rest == [batch.tolist() for batch, _ in whole[stop:]]
        assert all(len(batch) * dataset.lengths[batch].max() <= (after.max_tokens or 10**9) for batch in rest)


def test_floats_are_not_rounded_after_a_row_of_whole_numbers():
    assert pad_rows([[1, 0], [0.25, 0.5, 0.25]], 0).tolist() == [[1, 0, 0], [0.25, 0.5, 0.25]]
    assert pad_rows([np.ones(2, np.uint16), []], -100).tolist() == [[1, 1], [-100, -100]]
