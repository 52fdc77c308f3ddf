"""Computing one vector for each text from a model's features, as an `EmbeddingSpec` describes."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.models.embedding_spec import DENSE_HEAD, EmbeddingSpec, Pooling


def embed_tokens(model: nn.Module, net_input: Mapping[str, Tensor], spec: EmbeddingSpec) -> Tensor:
    """Return the float32 embeddings, [texts, size], of the right-padded `src_tokens` with their `src_lengths`."""
    features = model(**net_input, features_only=True)[0].float()
    vectors = _pool(features, net_input["src_lengths"], spec.pooling)
    if spec.dense:
        vectors = model.get_submodule(f"heads.{DENSE_HEAD}")(vectors).float()
    return F.normalize(vectors) if spec.normalize else vectors


def dense_layers(spec: EmbeddingSpec) -> nn.Sequential:
    """Return the spec's dense layers with new weights. Layer i is the module 2i, and its activation the next one."""
    layers = nn.Sequential()
    for layer in spec.dense:
        layers.append(nn.Linear(layer["in_features"], layer["out_features"], layer["bias"]))
        layers.append(getattr(nn, layer["activation"])())
    return layers


def _pool(features: Tensor, lengths: Tensor, pooling: Pooling) -> Tensor:
    """Reduce [texts, length, width] to [texts, width], leaving out the padding."""
    if pooling == "cls":
        return features[:, 0]
    if pooling == "last":
        return features.take_along_dim((lengths - 1)[:, None, None], dim=1)[:, 0]
    is_padding = (torch.arange(features.size(1), device=features.device) >= lengths[:, None])[:, :, None]
    if pooling == "max":
        return features.masked_fill(is_padding, -torch.inf).amax(1)
    return features.masked_fill(is_padding, 0).sum(1) / lengths[:, None]
