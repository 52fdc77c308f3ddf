import numpy as np
import pytest

import lmkit
from lmkit.data.loading.loader import Loader
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer


def masker(symbols, **options):
    dictionary = lmkit.Dictionary()
    for count, symbol in enumerate(symbols):
        dictionary.add_symbol(symbol, count)
    mask = dictionary.add_special("mask", "<mask>")
    return lmkit.Masker(lmkit.MaskingConfig(**options), WhitespaceTokenizer(dictionary, {})), mask


def many(apply, tokens, times=3000):
    sources, targets = zip(*(apply(tokens, key * 7919) for key in range(times)), strict=True)
    return np.array(sources), np.array(targets) != lmkit.IGNORE


def test_fifteen_percent_are_chosen_evenly_and_split_80_10_10():
    apply, mask = masker(map(str, range(1000)))
    tokens = np.arange(4, 54)
    sources, chosen = many(apply, tokens)
    assert set(chosen.sum(1)) == {7, 8}
    assert chosen.mean() == pytest.approx(0.15, abs=0.002)
    assert chosen.mean(0) == pytest.approx(0.15, abs=0.03)
    assert (sources == tokens)[~chosen].all()
    assert (sources == mask)[chosen].mean() == pytest.approx(0.8, abs=0.01)
    assert (sources == tokens)[chosen].mean() == pytest.approx(0.1, abs=0.01)
    assert sources.min() >= 4


@pytest.mark.parametrize("word", [["▁a", "b", "c"], ["a", "##b", "##c"], ["a@@", "b@@", "c"], ["Ġa", "b", "c"]])
def test_whole_words_are_masked_together(word):
    apply, _ = masker(word, mask_whole_words=True)
    _, chosen = many(apply, np.tile([4, 5, 6], 20), times=200)
    assert set(chosen.reshape(-1, 3).sum(1)) == {0, 3}
    assert chosen.mean() == pytest.approx(0.15, abs=0.01)


def test_spans():
    apply, _ = masker("ab", mask_multiple_length=4, mask_prob=0.04)
    _, chosen = many(apply, np.full(100, 4), times=200)
    for row in chosen:
        first = row.argmax()
        assert np.flatnonzero(row).tolist() == list(range(first, min(first + 4, 100)))


def test_protected_positions_are_left_alone():
    apply, _ = masker("ab", mask_prob=1.0)
    assert apply(np.array([4, 5, 4]), 1, protected=np.array([True, False, True]))[1].tolist() == [-100, 5, -100]


def test_masks_are_new_in_each_epoch_and_the_same_for_any_workers(data):
    task = lmkit.MaskedLMTask.setup(lmkit.MaskedLMConfig(data=str(data), tokens_per_sample=64))
    dataset = task.load_dataset(lmkit.Split("train", training=True))

    def first_samples(**how):
        with Loader(dataset, **how) as loader:
            return [tuple(part.batch["target"][0]) for part in loader.load((np.arange(2), 1, e) for e in (1, 2, 3))]

    assert len(set(first_samples())) == 3
    assert first_samples() == first_samples(ahead=3) == first_samples(workers=2)
