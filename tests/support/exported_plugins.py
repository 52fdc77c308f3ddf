"""Plugin tasks whose models are exported."""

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


class Nearsighted(lmkit.Attention):
    """An attention without weights of its own, which is the standard one on all but very long inputs."""

    reach = 1000

    def score_bias(self, distances):
        return (-9.0 * (distances.abs() > self.reach)).expand(self.heads, -1)


def make_nearsighted(self, build):
    model = build()
    for index, block in enumerate(model.stack.blocks):
        block.attention = Nearsighted(model.stack.spec, index)
    return model


@register("nearsighted_language_modeling", "gpt2", "cross_entropy")
class NearsightedCausal(PlainCausal):
    build_model = make_nearsighted


@register("nearsighted_masked")
class NearsightedMasked(PlainMasked):
    build_model = make_nearsighted
