"""Plugin tasks whose models are exported."""

from torch import nn

import lmkit


class Copying(lmkit.BlockDataset):
    def item(self, index, rng):
        tokens = self.blocks.get(index)
        return {"src_tokens": tokens, "target": tokens}


def register(name, arch="roberta", criterion="masked_lm"):
    return lmkit.register_task(name, dataclass=lmkit.TextConfig, defaults={"arch": arch, "criterion": criterion})


@register("plain_text")
class PlainText(lmkit.TextTask):
    def load_dataset(self, split):
        return Copying(self.load_blocks(split), self.dictionary.pad)


@register("plain_masked")
class PlainMasked(PlainText):
    objective = "masked"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dictionary.add_special("mask", "<mask>")


@register("plain_language_modeling", "gpt2", "cross_entropy")
class PlainCausal(PlainText):
    objective = "causal"


@register("reversed_text")
class ReversedText(PlainText):
    def encode(self, text):
        return super().encode(text)[::-1]


@register("broken_text")
class BrokenText(PlainText):
    def encode(self, text):
        raise KeyError("the plugin's own fault")


class Louder(nn.Module):
    """Wraps an attention, and keeps the names of its weights."""

    factor = 3.0

    def forward(self, *arguments, **named):
        return self.factor * super().forward(*arguments, **named)


@register("louder_language_modeling", "gpt2", "cross_entropy")
class LouderAttention(PlainCausal):
    def build_model(self, build):
        model = build()
        for block in model.stack.blocks:
            block.attention.__class__ = type("LouderAttention", (Louder, type(block.attention)), {})
        return model
