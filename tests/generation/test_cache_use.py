"""The trial that decides whether a plugin's model may generate from the key-value cache."""

import torch
import torch.nn.functional as F

import lmkit
from lmkit.distributed.device import HOST
from lmkit.generation.cache_use import reason_against_cache
from support import randomise


class Shifted(lmkit.Attention):
    """Mixes each token with the one before, which the cache does not give it."""

    def project(self, x, layout):
        return super().project(x + layout.pack(F.pad(layout.unpack(x), (0, 0, 1, -1))), layout)


@torch.no_grad()
def test_the_cache_is_used_only_while_zero_weights_hide_the_layer_that_it_would_break():
    spec = lmkit.StackSpec(30, 40, 1, 16, 4, 24, causal=True)
    head = lmkit.VocabularyHead(spec, None, transform=False, bias=False)
    model = lmkit.LanguageModel(lmkit.Stack(spec, attention=Shifted), head).eval()
    for parameter in head.parameters():
        parameter.zero_()
    assert reason_against_cache(model, HOST, [29]) is None
    assert "other logits from a cache" in reason_against_cache(randomise(model), HOST, [29])
