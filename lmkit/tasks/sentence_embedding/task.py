"""Embedding a text as one vector."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import Batch, Dataset, Subset
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.embedding_spec import DENSE_HEAD, EMBEDDING_SPEC, EmbeddingSpec, Pooling
from lmkit.models.heads import Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Predictor, Split
from lmkit.tasks.common.scoring import regression_metrics
from lmkit.tasks.common.supervised import FINE_TUNING_DEFAULTS, SupervisedConfig, SupervisedTask
from lmkit.tasks.sentence_embedding.dataset import TextFormat, TextGroups, truncation_message
from lmkit.tasks.sentence_embedding.reader import EmbeddingDataConfig, preprocess_texts


@dataclasses.dataclass
class SentenceEmbeddingConfig(SupervisedConfig):
    """The options of the task `sentence_embedding`. `--tokens-per-sample` limits each text of a sample."""

    embedding_pooling: Pooling | None = option(
        None,
        "how the tokens' features become one vector: mean and max are taken over all tokens, cls takes the first "
        "token's, and last the last token's (default: the model's own, or else mean)",
    )
    normalize_embeddings: bool | None = option(
        None, "scale each embedding to length 1 (default: as the model does, or else not)"
    )
    embedding_prompt: str | None = option(
        None, "the text to put before every text, such as 'query: ' (default: the model's default prompt, if any)"
    )


@register_task(
    "sentence_embedding",
    dataclass=SentenceEmbeddingConfig,
    defaults=FINE_TUNING_DEFAULTS | {"criterion": "sentence_embedding"},
)
class SentenceEmbeddingTask(SupervisedTask):
    """Embed a text as one vector, learnt from pairs, triplets, scored pairs or plain lines."""

    cfg: SentenceEmbeddingConfig
    preprocess_config = EmbeddingDataConfig
    heads = Heads(vocabulary=False)
    _adds_mask_token = False

    def __init__(self, cfg: SentenceEmbeddingConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> None:
        super().__init__(cfg, tokenizer, assets)
        self.predicts_embeddings = False  # a validation needs none, and would hold them all in memory
        self._use_spec(assets)

    def _use_spec(self, assets: Mapping[str, bytes]) -> None:
        """Set `embedding` to the spec in a model's assets, changed by the user's options."""
        cfg = self.cfg
        given: dict[str, Any] = {
            "pooling": cfg.embedding_pooling,
            "normalize": cfg.normalize_embeddings,
            "prompt": cfg.embedding_prompt,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        self.embedding = dataclasses.replace(EmbeddingSpec.of(assets), **changes)
        self.assets[EMBEDDING_SPEC] = self.embedding.to_bytes()

    @classmethod
    def preprocess(cls, cfg: EmbeddingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
        preprocess_texts(cfg, make_tokenizer, out)

    @classmethod
    def setup(cls, cfg: SentenceEmbeddingConfig) -> Self:
        task = super().setup(cfg)
        if task.folders[0].has("valid.score"):
            task.goal = ("spearman", True)
        return task

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        if EMBEDDING_SPEC not in assets and self.cfg.embedding_pooling is None:
            notice(f"{source} has no pooling of its own, so its tokens are averaged. See --embedding-pooling.")
        self._use_spec(assets)

    def build_model(self, build: Callable[[], Any]) -> Any:
        from lmkit.models.base import hooks_of
        from lmkit.models.pooling import dense_layers

        model = build()
        if hooks_of(model).objective == "seq2seq":
            raise UserError("sentence_embedding needs an encoder or a decoder, and this model is an encoder-decoder.")
        if self.embedding.dense:
            model.add_head(DENSE_HEAD, dense_layers(self.embedding), per=None)
        return model

    def text_format(self, prompt: str | None = None) -> TextFormat:
        """Return how texts become inputs, with this prompt or else the task's.

        Raises a `UserError` if lmkit cannot compute the model's embeddings.
        """
        spec = self.embedding
        if spec.obstacle:
            raise UserError(f"{spec.obstacle} lmkit can use it only as a plain encoder, for other tasks.")
        prompt = spec.prompt if prompt is None else prompt
        if prompt and not spec.pools_prompt:
            raise UserError(
                "The model's Pooling module has include_prompt = false, which lmkit has no equivalent of. "
                "To embed without a prompt, add --embedding-prompt ''."
            )
        found = TextFormat(self.tokenizer, *self.special_tokens_around, self.max_positions, prompt, spec.lower_case)
        if len(found.encode([""])[0]) >= found.room:
            raise UserError(f"The prompt leaves no room for a text in {found.max_length} tokens. Shorten it.")
        return found

    def load_dataset(self, split: Split) -> Dataset:
        folder, name, text_format = self.folder(split), split.name, self.text_format()
        tokens = folder.open(name, len(self.dictionary))
        if not (folder.has(f"{name}.raw") and folder.has(f"{name}.id")):
            raise UserError(
                f"{folder.path} is for another task. Make it with lmkit-preprocess --task sentence_embedding."
            )
        texts, samples = folder.open(f"{name}.raw"), len(folder.open(f"{name}.id"))
        dataset = TextGroups(tokens, texts, samples, self._scores(split), text_format, split.training)
        if message := truncation_message(dataset.lengths.ravel(), text_format):
            notice(f"{name}: {message} See --tokens-per-sample.")
        chosen = self.chosen_examples(samples, split)
        return dataset if len(chosen) == samples else _Chosen(dataset, chosen)

    def _scores(self, split: Split) -> np.ndarray | None:
        if not self.folder(split).has(f"{split.name}.score"):
            return None
        stored = self.folder(split).open(f"{split.name}.score")
        return stored.read(0, stored.total)

    def evaluate(self, split: Split, predictions: Mapping[int, Any]) -> Mapping[str, float]:
        scores = self._scores(split)
        if scores is None:
            return {}
        metrics = regression_metrics(scores[list(predictions)], np.array(list(predictions.values())))
        return {name: metrics[name] for name in ("spearman", "pearson")}

    def predict(self, predictor: Predictor) -> Iterator[dict[str, Any]]:
        self.predicts_embeddings = True
        for split, predictions in predictor.run_in_parts():
            ids = self.folder(split).open(f"{split.name}.id")
            for index, vectors in sorted(predictions.items()):
                row = {"id": ids.text(index), "embedding": vectors[0]}
                if len(vectors) > 1:
                    norms = max(np.linalg.norm(vectors[0]) * np.linalg.norm(vectors[1]), 1e-24)
                    row |= {"pair_embedding": vectors[1], "similarity": float(vectors[0] @ vectors[1] / norms)}
                yield row

    def describe(self, batch: Batch, row: int) -> str:
        count, describe_text = batch["hashes"].shape[1], super().describe
        lines = [describe_text({"net_input": batch["net_input"]}, row * count + text) for text in range(count)]
        if "target" in batch:
            lines.append(f"score: {batch['target'][row]:g}")
        return "\n".join(lines)


class _Chosen(Subset):
    """The samples of --few-shot. As for all samples, the model's positions limit each text, and not their sum."""

    def max_size(self) -> int:
        return self.dataset.max_size()
