import numpy as np
import torch

import lmkit
from lmkit.modules import keyed_dropout


def two_draws(samples, length, update=0):
    with keyed_dropout(1, update, np.array(samples)):
        return [lmkit.keyed_uniform(torch.zeros(len(samples), length)) for _ in range(2)]


def test_a_samples_numbers_do_not_depend_on_its_batch():
    for in_batch, alone in zip(two_draws([4, 9, 2], 12), two_draws([9], 5), strict=True):
        assert torch.equal(in_batch[1, :5], alone[0])


def test_the_numbers_are_uniform_and_new_for_each_draw_sample_and_update():
    first, second = two_draws([0, 1], 20000)
    draws = torch.cat([first, second, two_draws([0], 20000, update=1)[0]])
    assert draws.min() >= 0 and draws.max() < 1
    assert (torch.histc(draws, 10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.005
    assert (torch.corrcoef(draws) - torch.eye(5)).abs().max() < 0.03
