"""`Handle.embed`: the embeddings of texts in memory, computed in batches of similar length."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.loading.batching import WINDOW, Limits, batch_by_size
from lmkit.distributed.device import Device
from lmkit.errors import UserError
from lmkit.inference.text_lists import refuse_table
from lmkit.messages import warn
from lmkit.models.base import hooks_of
from lmkit.models.embedding_spec import DENSE_HEAD, EmbeddingSpec
from lmkit.models.pooling import embed_tokens
from lmkit.tasks.base import Task
from lmkit.tasks.sentence_embedding.dataset import TextFormat, truncation_message
from lmkit.tasks.sentence_embedding.task import SentenceEmbeddingConfig, SentenceEmbeddingTask

# The tokens of a batch. On a CPU, a larger one is no faster.
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384


@torch.no_grad()
def embed_texts(
    models: list[nn.Module], task: Task, device: Device, texts: str | Iterable[str], prompt: str | None
) -> Tensor:
    """Return the embeddings of texts as float32 on the CPU: [size] for one text, and [texts, size] for a list."""
    if isinstance(texts, str):
        return embed_texts(models, task, device, [texts], prompt)[0]
    refuse_table(texts, "embed")
    texts = list(texts) if isinstance(texts, Iterable) else [texts]
    _check_texts([*texts, prompt or ""])
    if not texts:
        return embed_texts(models, task, device, [""], prompt)[:0]
    model, embedder = models[0], _embedding_task(models, task)
    text_format = embedder.text_format(prompt)
    result = torch.empty(0)
    lengths: list[int] = []
    for start in range(0, len(texts), WINDOW):
        encoded = text_format.encode(texts[start : start + WINDOW])
        lengths += map(len, encoded)
        vectors = _embed_ids(model, embedder.embedding, text_format, device, encoded)
        if not start:
            result = torch.empty(len(texts), vectors.size(1))
        result[start : start + WINDOW] = vectors
    if message := truncation_message(np.array(lengths), text_format):
        warn(f"{message} lmkit.load(MODEL, tokens_per_sample=N) sets that limit.")
    return result


def _embed_ids(
    model: nn.Module, spec: EmbeddingSpec, text_format: TextFormat, device: Device, encoded: list[list[int]]
) -> Tensor:
    """Return the embeddings of tokenized texts, [texts, size], on the CPU. Equal texts are computed once."""
    inputs = [tuple(text_format.input_of(ids)) for ids in encoded]
    distinct = sorted(dict.fromkeys(inputs), key=len, reverse=True)
    limits = Limits(max_tokens=_CPU_TOKENS if device.place.type == "cpu" else _GPU_TOKENS)
    parts = []
    for indices in batch_by_size(np.arange(len(distinct)), np.array([len(ids) for ids in distinct]), limits):
        net_input = device.put(text_format.net_input([distinct[index] for index in indices]))
        with device.precision():
            parts.append(embed_tokens(model, net_input, spec).clone())  # a view would keep all features alive
    rows = {ids: row for row, ids in enumerate(distinct)}
    return torch.cat(parts).cpu()[[rows[ids] for ids in inputs]]


def _check_texts(texts: list[str]) -> None:
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"embed takes a text, or a list of texts, and got a {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"embed: text {number} holds half of a surrogate pair, which is no character.") from None


def _embedding_task(models: list[nn.Module], task: Task) -> SentenceEmbeddingTask:
    """Return the task if it is for embeddings, and else the one that `--task sentence_embedding` would give."""
    hooks = hooks_of(models[0])
    if len(models) > 1 or "seq2seq" in (hooks.objective, task.objective):
        raise UserError("embed needs one encoder or decoder, and not an ensemble or an encoder-decoder.")
    if isinstance(task, SentenceEmbeddingTask):
        return task
    length = task.max_positions or hooks.max_positions or SentenceEmbeddingConfig().tokens_per_sample
    embedder = SentenceEmbeddingTask(SentenceEmbeddingConfig(tokens_per_sample=length), task.tokenizer, task.assets)
    if embedder.embedding.dense and f"heads.{DENSE_HEAD}" not in dict(models[0].named_modules()):
        raise UserError("The model's Dense modules were not loaded. Load it with task='sentence_embedding'.")
    return embedder
