"""An estimate of the memory that one rank needs for training, from the model's shapes alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from lmkit.modules import Stack, StackSpec, VocabularyHead
from lmkit.modules.attention import Attention
from lmkit.modules.block import Block
from lmkit.modules.lora import stored_weight
from lmkit.training.objective import Objective

_FP32 = 4  # bytes
_LOSS_ROWS = 512  # rows of logits that the vocabulary loss holds at a time on a CPU
_GPU_LOSS_BYTES = 1 << 30  # the most bytes of logits that it holds on a GPU
_FREED_BLOCKS = 1.15  # an allocator keeps freed blocks that it cannot use again at once
_HOLES = 0.5  # the share of a recomputed block that stays behind as holes in the C heap
_KEPT_SCORES = 2  # the [heads, queries, keys] tensors that a plugin's `attend` typically keeps for the backward pass
_PASSING_SCORES = 4  # those that exist only while one layer runs


class Plan(NamedTuple):
    """The facts about a run, other than its model, on which a rank's memory depends."""

    tokens: int  # in the largest batch
    length: int  # of the longest sample
    accumulates: bool  # whether an update has several batches on a rank
    optimizer: str
    ranks: int
    shard_count: int  # 1 if the model is not sharded
    dtype: torch.dtype  # of the matrix products
    on_cpu: bool


def estimate_memory(objective: Objective, plan: Plan) -> dict[str, float]:
    """Return the bytes that a rank holds at its peak, by kind, such as "weights" and "activations"."""
    weights = _count(objective.parameters())
    trained = _count(parameter for parameter in objective.parameters() if parameter.requires_grad)
    in_blocks = [_count(block.parameters()) for block in objective.modules() if isinstance(block, Block)]
    moments = 2 * trained
    if plan.optimizer == "muon":  # Muon keeps one moment, not two, for the blocks' matrices
        moments -= min(sum(in_blocks), trained)
    parts = {
        "weights": _FP32 * weights / plan.shard_count,
        "gradients": _FP32 * trained / plan.shard_count,
        "optimizer state": _FP32 * moments / plan.shard_count,
    }
    size = plan.dtype.itemsize
    activations = plan.tokens * _activation_bytes(objective, plan)
    if not plan.accumulates and (plan.ranks == 1 or plan.shard_count > 1):
        # The gradients of a single batch take the place of activations that the backward pass has freed.
        activations = max(activations - parts["gradients"] / 2, activations / 2)
    parts["activations"] = _FREED_BLOCKS * activations
    parts["loss"] = _loss_bytes(objective, plan)
    if plan.shard_count > 1:
        # FSDP2 holds unsharded: the weights outside the blocks with their gradient, two blocks' weights (those of one
        # block twice), and one block's gradient.
        largest = max(in_blocks, default=0)
        parts["gathered weights"] = _FP32 * 4 * (weights - sum(in_blocks)) + largest * (4 * size + 2 * _FP32)
    elif size < _FP32:
        parts["weights in half precision"] = size * weights
    return parts


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _activation_bytes(module: nn.Module, plan: Plan) -> float:
    """Return the bytes of activations that the module's forward pass keeps for each token."""
    size = plan.dtype.itemsize
    if isinstance(module, Stack):
        return _stack_bytes(module.spec, plan, _frozen_blocks(module)) + _score_bytes(module, plan)
    if isinstance(module, VocabularyHead):
        return 0
    if isinstance(module, nn.Linear | nn.Conv1d):  # a layer's output, and that of a norm or an activation after it
        return 2 * size * stored_weight(module).size(0)
    if isinstance(module, nn.MultiheadAttention):
        return 6 * size * module.embed_dim
    if isinstance(module, nn.RNNBase):
        return 12 * size * module.hidden_size * module.num_layers * (2 if module.bidirectional else 1)
    if isinstance(module, nn.Embedding):
        return 2 * _FP32 * module.embedding_dim
    return sum(_activation_bytes(child, plan) for child in module.children())


def _frozen_blocks(stack: Stack) -> int:
    """Return the number of lowest blocks that no backward pass reaches, because nothing in or below them trains."""
    if stack.spec.source_width or _trains(stack.embeddings) or (stack.relative_bias and _trains(stack.relative_bias)):
        return 0
    return next((index for index, block in enumerate(stack.blocks) if _trains(block)), len(stack.blocks))


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _stack_bytes(spec: StackSpec, plan: Plan, frozen_blocks: int) -> float:
    """Return the bytes of activations that a transformer stack keeps for each token."""
    layers = spec.layers - frozen_blocks
    size = plan.dtype.itemsize
    attention = 2 * (spec.heads + (spec.kv_heads or spec.heads)) * spec.head_width  # queries, keys, values and output
    feed_forward = (3 if spec.gated else 2) * spec.ffn_width
    block = 2 * spec.width * (_FP32 + size) + size * (attention + feed_forward)  # with both norms' input and output
    if spec.source_width:  # cross-attention, taking the source to be as long as the target
        block += spec.width * (_FP32 + size) + size * 4 * spec.heads * spec.head_width
    # In a bidirectional model, most of the last block runs only on the tokens that have a target.
    kept = (layers if spec.causal else max(layers - 0.7, 0)) * block
    if spec.checkpoint_activations:
        kept = layers * _FP32 * spec.width + block
        if plan.on_cpu and plan.shard_count == 1:
            kept += _HOLES * layers * block
    return kept + 0.7 * block + 2 * _FP32 * spec.width  # with the gradients in a block, and the embeddings


def _score_bytes(stack: Stack, plan: Plan) -> float:
    """Return the bytes of attention scores for each token, in the layers whose plugin bypasses the fused kernel."""
    hooks = ("attend",) if plan.on_cpu else ("attend", "score_bias")
    attentions = [layer for layer in stack.modules() if isinstance(layer, Attention)]
    unfused = sum(any(layer._overrides(hook) for hook in hooks) for layer in attentions)
    if stack.spec.relative_buckets and not plan.on_cpu:
        unfused = len(attentions)
    if not unfused:
        return 0
    kept = 1 if stack.spec.checkpoint_activations else unfused
    return (_KEPT_SCORES * kept + _PASSING_SCORES) * _FP32 * stack.spec.heads * plan.length


def _loss_bytes(objective: Objective, plan: Plan) -> float:
    """Return the bytes for the vocabulary loss: a chunk of logits, and two gradients of a trained output layer."""
    total = 0.0
    for head in objective.modules():
        if isinstance(head, VocabularyHead):
            weight = stored_weight(head)
            symbols, has_gradient = len(weight), weight.requires_grad or head.trained_rows is not None
            logits = _FP32 * symbols * min(plan.tokens, _LOSS_ROWS if plan.on_cpu else math.inf)
            total += min(logits, _GPU_LOSS_BYTES) + (2 * _FP32 * weight.numel() if has_gradient else 0)
    return total
