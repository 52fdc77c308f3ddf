"""A plugin can wrap or subclass the dataset of every built-in task."""

import copy
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.datasets.base import make_batch
from lmkit.registry import TASKS
from support import TINY, make_data, prose, run, spawn
from support.tables import write_lines

CROPS = {"tokens_per_sample": 6, "sample_break_mode": "eos", "shorten_method": "random_crop"}
CASES = {
    "masked": ("masked_lm", "text", CROPS | {"mask_prob": 0.5}),
    "causal": ("language_modeling", "text", CROPS | {"isolate": "lines", "add_bos_token": True}),
    "bert": ("bert_pretraining", "text", {"tokens_per_sample": 16}),
    "blend": ("masked_lm", "text", {"data": "", "data_path": ["3", "text", "1", "text"], "tokens_per_sample": 12}),
    "classes": ("sentence_prediction", "labelled", {}),
    "few classes": ("sentence_prediction", "labelled", {"few_shot": 5}),
    "choices": ("sentence_ranking", "labelled", {}),
    "few choices": ("sentence_ranking", "labelled", {"few_shot": 5}),
    "spans": ("span_qa", "labelled", {"tokens_per_sample": 10}),
}
PLUGIN = """
import numpy as np
import lmkit

class OnlyMasks(lmkit.DatasetWrapper):
    def __init__(self, dataset, dictionary):
        super().__init__(dataset)
        self.bos, self.mask = dictionary.bos(), dictionary.mask

    def item(self, index, rng):
        item = super().item(index, rng)
        assert item["src_tokens"][0] == self.bos or item["target"][0] == self.bos
        item["src_tokens"][item["target"] != lmkit.IGNORE] = self.mask
        return item

DEFAULTS = {"arch": "modernbert_small", "criterion": "masked_lm"}

@lmkit.register_task("only_masks", dataclass=lmkit.MaskedLMConfig, defaults=DEFAULTS)
class OnlyMasksTask(lmkit.MaskedLMTask):
    def load_dataset(self, split):
        return OnlyMasks(super().load_dataset(split), self.dictionary)
"""


def built_in(task, data, options):
    lines = prose(12).splitlines()
    if data == "text":
        make_data(data, "\n\n".join(f"{line}\n{line}" for line in lines))
    else:
        answers = [{"text": "the", "answer_start": 0}]
        rows = [
            {"text": line, "label": n % 2, "choices": ["no", "yes", "may be"][: 2 + (n == 2)], "answers": answers}
            for n, line in enumerate(lines)
        ]
        write_lines("a.jsonl", [row | {"question": "who", "context": row["text"]} for row in rows])
        run(f"preprocess --task {task} --trainpref a.jsonl --destdir {data}")
    entry = TASKS[task]
    return entry.target.setup(entry.options()(**{"data": data} | options)).dataset(lmkit.Split("train", training=True))


class ByItem(lmkit.DatasetWrapper):
    def item(self, index, rng):
        rng.random()  # a wrapper's own draws leave the wrapped sample as it is
        return super().item(index, rng) | {"extra": index}


class ByBatch(lmkit.DatasetWrapper):
    def batch(self, indices, seed, epoch):
        return super().batch(indices, seed, epoch) | {"extra": indices}


class ByHand(lmkit.Dataset):
    def __init__(self, inner):
        self.inner, self.pad = inner, inner.pad

    def __len__(self):
        return len(self.inner)

    def sizes(self, indices):
        return self.inner.sizes(indices)

    def item(self, index, rng):
        return self.inner.item(index, rng) | {"extra": index}


def subclassed(dataset):
    class Subclass(type(dataset)):
        def item(self, index, rng):
            return super().item(index, rng) | {"extra": index}

    dataset = copy.copy(dataset)
    dataset.__class__ = Subclass
    return dataset


@pytest.mark.parametrize("case", CASES)
def test_a_wrapper_or_a_subclass_gets_the_samples_of_the_built_in_batches(case):
    dataset = built_in(*CASES[case])
    for indices in (np.arange(len(dataset))[::-1], np.array([0, 1])):
        expected = make_batch(dataset, indices, 7, 3) | {"extra": indices}
        for wrap in (ByItem, ByBatch, subclassed):
            np.testing.assert_equal(make_batch(wrap(dataset), indices, 7, 3), expected)
        plain = make_batch(ByHand(dataset), indices, 7, 3)
        del expected["ntokens"]  # some datasets count tokens in a `collate` of their own
        np.testing.assert_equal({key: plain[key] for key in expected}, expected)


def test_a_sample_that_is_asked_for_twice_is_masked_twice():
    dataset = built_in("masked_lm", "text", {"mask_prob": 0.5})

    def two_views(seed):
        rng = np.random.default_rng(seed)
        return [dataset.item(0, rng)["target"].tolist() for _ in range(2)]

    for seed in ([1, 1, 0], 5):
        assert two_views(seed) == two_views(seed)
        assert two_views(seed)[0] != two_views(seed)[1]


def test_a_wrapper_that_lengthens_samples_reports_its_own_longest():
    class Longer(lmkit.DatasetWrapper):
        def sizes(self, indices):
            return super().sizes(indices) + 2

    dataset = built_in(*CASES["masked"])
    assert (lmkit.DatasetWrapper(dataset).max_size(), Longer(dataset).max_size()) == (6, 8)


def test_wrapping_the_items_of_a_dataset_of_whole_batches_says_what_to_write():
    class Whole(ByHand):
        item = lmkit.Dataset.item

        def batch(self, indices, seed, epoch):
            return self.inner.batch(indices, seed, epoch)

    with pytest.raises(NotImplementedError, match=r"Whole makes only whole batches.*override batch"):
        ByItem(Whole(built_in(*CASES["masked"]))).batch(np.array([0]), 1, 1)


def test_a_plugin_that_wraps_the_masked_dataset_trains_in_a_worker(data):
    Path("only_masks.py").write_text(PLUGIN)
    flags = f"{TINY} --arch modernbert_small --max-update 2 --log-interval 1 --no-save"
    wrapped = spawn("train", data, flags, "--user-dir only_masks.py --task only_masks --num-workers 1").rows()
    same = run("train", data, flags, "--task masked_lm --leave-unmasked-prob 0 --random-token-prob 0").rows()
    assert [row["loss"] for row in wrapped] == pytest.approx([row["loss"] for row in same])
