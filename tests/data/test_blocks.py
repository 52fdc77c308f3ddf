from pathlib import Path

import numpy as np
import pytest

from lmkit.data.datasets.blocks import TokenBlocks, block_bounds
from lmkit.data.storage.indexed import IndexedArrays
from lmkit.data.storage.indexed_writer import IndexedWriter
from support import reference_cases


def stored(lines, name="lines"):
    with IndexedWriter(Path(name), np.uint16) as writer:
        for line in lines:
            writer.add(line)
    return IndexedArrays(Path(name))


def contents(blocks, **when):
    return [blocks.get(index, **when).tolist() for index in range(len(blocks))]


def test_blocks_are_fairseqs():
    cases = reference_cases("batching/blocks.json")
    assert {case["break_mode"] for case in cases} == {"none", "complete", "complete_doc", "eos"}
    for number, case in enumerate(cases):
        size, mode = case["block_size"], case["break_mode"]
        assert block_bounds(np.array(case["sizes"]), size, mode).tolist() == case["slice_indices"]
        ours = contents(TokenBlocks([stored(case["sentences"], f"case{number}")], size, mode))
        if max(map(len, case["blocks"])) <= size:
            assert ours == case["blocks"]
        assert np.concatenate(ours).tolist() == np.concatenate(case["blocks"]).tolist()


@pytest.mark.parametrize("mode", ["none", "complete", "eos"])
@pytest.mark.parametrize("seed", range(5))
def test_every_token_is_in_one_block_that_fits(mode, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 30, 40)
    lines = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    blocks = TokenBlocks([stored(lines[:15], "a"), stored(lines[15:], "b")], 11, mode)
    found = contents(blocks)
    assert np.concatenate(found).tolist() == list(range(sizes.sum()))
    assert list(map(len, found)) == blocks.sizes(np.arange(len(blocks))).tolist()
    assert max(map(len, found)) == blocks.max_size() <= 11


def test_shortening_acts_on_lines_and_counts_what_it_cuts():
    file = stored([range(10), [50, 51]])
    truncated = TokenBlocks([file], 4, "eos", "truncate")
    assert (contents(truncated), truncated.cut_tokens) == ([[0, 1, 2, 3], [50, 51]], 6)
    crops = [contents(TokenBlocks([file], 4, "eos", "random_crop"), epoch=epoch)[0] for epoch in range(80)]
    assert {tuple(crop) for crop in crops} == {tuple(range(first, first + 4)) for first in range(7)}
