"""Converting the encoder and its detector to and from Hugging Face's `ElectraForPreTraining`."""

from typing import Any

from torch import Tensor

import lmkit


@lmkit.register_huggingface_family("electra")
class ElectraFamily(lmkit.BertFamily):
    """ELECTRA's discriminator is BERT under another prefix, with the detector as its only head."""

    task, body, kinds = "electra", "electra", ()
    output_head, training_only = "detector", ("heads.generator",)

    def options(self, config: Any) -> lmkit.EncoderConfig:
        self.require(config, embedding_size=config.hidden_size, hidden_act="gelu")
        return super().options(config)

    def config(self, loaded: lmkit.LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        lmkit.require_options(loaded.cfg.model, self.name, activation_fn="gelu")  # the detector's activation
        return super().config(loaded, weights) | {"embedding_size": loaded.cfg.model.encoder_embed_dim}

    def head_links(self, kind: str) -> list[lmkit.Link]:
        return [
            lmkit.Link("heads.detector.0", "discriminator_predictions.dense"),
            lmkit.Link("heads.detector.2", "discriminator_predictions.dense_prediction"),
        ]
