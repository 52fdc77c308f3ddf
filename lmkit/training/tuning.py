"""Training only some of a model's weights: what `--lora-rank` and `--freeze` do to a model that has been loaded."""

import collections
import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from lmkit.checkpoint.merging import Adapters
from lmkit.config import Config
from lmkit.config.schema import TuningConfig
from lmkit.data.dictionary import Dictionary, is_filler
from lmkit.errors import UserError
from lmkit.messages import excerpt, warn
from lmkit.modules.attention import Attention
from lmkit.modules.block import Block
from lmkit.modules.cross_attention import CrossAttention
from lmkit.modules.feed_forward import FeedForward
from lmkit.modules.heads import VocabularyHead
from lmkit.modules.lora import Parts, add_adapter, add_rows

# The output layers of a task, which train in full even if the pretrained model has them.
_TASK_HEADS = ("classifier.", "token_classifier.", "pair_classifier.", "heads.", "classification_heads.")
# In transformers, too, these models have one layer for queries, keys and values, to which peft gives one adapter.
_FUSED_FAMILIES = ("gpt2", "transformer_lm", "modernbert")
_LISTED_NAMES = 40
# For each of lmkit's layers, the names that transformers' models have for it, and that peft's users know.
_OTHER_NAMES = {
    "q": ("q_proj", "query", "q_lin"),
    "k": ("k_proj", "key", "k_lin"),
    "v": ("v_proj", "value", "v_lin"),
    "qkv": ("c_attn", "qkv_proj", "query_key_value", "Wqkv"),
    "out": ("o_proj", "out_proj", "out_lin", "o"),
    "gate": ("gate_proj",),
    "up": ("up_proj", "c_fc", "fc1"),
    "down": ("down_proj", "fc2"),
    "embeddings": ("embed_tokens", "wte", "word_embeddings"),
    "head": ("lm_head",),
    "blocks": ("layers", "layer", "h"),
    "attention": ("self_attn", "attn"),
}


class _Matrix(NamedTuple):
    """The weight of a linear layer, which may get adapters."""

    weight: Tensor
    layer_name: str
    parts: dict[str, int]  # the number of rows of each projection in it, by a name such as "blocks.0.attention.q"


def freeze(model: nn.Module, cfg: Config) -> None:
    """Freeze the weights that `--freeze` names, in a run without LoRA."""
    if not (patterns := cfg.tuning.freeze):
        return
    frozen, parts = _frozen(model, cfg)
    for matrix in _fused_matrices(model, cfg):
        if matrix.weight not in frozen and (named := [part for part in matrix.parts if part in parts]):
            words = ",".join(part.rpartition(".")[2] for part in matrix.parts)
            raise UserError(
                f"--freeze names {named[0]}, but {words} are one weight, which only --lora-rank takes apart. "
                f"Freeze all of them, as in --freeze {words}, or none."
            )
    for weight in frozen:
        weight.requires_grad = False
    if not any(weight.requires_grad for weight in model.parameters()):
        names = dict(model.named_parameters(remove_duplicate=False))
        raise UserError(f"--freeze {','.join(patterns)} leaves nothing to train. Name fewer of: {_listed(names)}.")


def warn_of_frozen_tokens(model: nn.Module, cfg: Config, new_ids: Sequence[int], dictionary: Dictionary) -> None:
    """Warn if `--freeze` keeps the rows of the tokens that the pretrained model lacks from training."""
    tokens = [dictionary[index] for index in new_ids if not is_filler(dictionary[index])]
    if tokens and _frozen(model, cfg)[0] & _token_tables(model, len(dictionary)):
        warn(
            f"--freeze {','.join(cfg.tuning.freeze)} also freezes the rows of the new tokens "
            f"{excerpt(' '.join(tokens), 200)}, which stay untrained. Leave the embeddings and the output layer out "
            "of --freeze. With --lora-rank, only the new rows of them then train."
        )


def choose_adapters(
    model: nn.Module, cfg: Config, pretrained: Collection[Tensor], new_ids: Sequence[int], dictionary: Dictionary
) -> Adapters:
    """Decide what a new LoRA run trains: adapters, the task's heads, any other new weights, and new tokens' rows.

    Args:
        model: The model, with its pretrained weights and its transform.
        cfg: The run's options.
        pretrained: The parameters that came from the pretrained model, as a set.
        new_ids: The ids of the tokens that the pretrained model lacks.
        dictionary: The data's dictionary.
    """
    options, weights = cfg.tuning, dict(model.named_parameters(remove_duplicate=False))
    frozen, frozen_parts = _frozen(model, cfg)
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad and weight not in frozen}
    outside_heads = {weight for name, weight in weights.items() if not name.startswith(_TASK_HEADS)}
    whole = [name for name, weight in trainable.items() if weight not in pretrained or weight not in outside_heads]

    matrices = {
        name: matrix
        for name, matrix in _matrices(model, cfg).items()
        if matrix.weight in pretrained and not name.startswith(_TASK_HEADS)
    }
    chosen = _chosen_parts(model, matrices, options)
    # What a plugin has frozen stays as it is, unless it has frozen every layer, as one with adapters of its own does.
    chosen = {name: parts for name, parts in chosen.items() if weights[name].requires_grad} or chosen
    for name, parts in chosen.items():
        named = zip(matrices[name].parts, parts, strict=True)
        chosen[name] = [(rows, is_target and part not in frozen_parts) for part, (rows, is_target) in named]
    chosen = {name: parts for name, parts in chosen.items() if any(has_adapter for _, has_adapter in parts)}
    chosen = {name: parts for name, parts in chosen.items() if weights[name] not in frozen}
    if not chosen:
        raise UserError(
            f"--freeze {','.join(options.freeze)} leaves no layer for --lora-rank to adapt. LoRA itself freezes the "
            f"pretrained weights, so name only layers that should get no adapter. There are: {_listed(weights)}."
        )

    tables = _token_tables(model, len(dictionary)) if new_ids else set()
    by_token = [name for name, weight in trainable.items() if weight in tables and name not in whole]
    chosen = {name: parts for name, parts in chosen.items() if name not in by_token}
    alpha = options.lora_alpha or 2.0 * options.lora_rank
    id_range = (min(new_ids), max(new_ids) + 1) if new_ids else (0, 0)
    return Adapters(options.lora_rank, alpha, chosen, whole, by_token, id_range)


def add_adapters(model: nn.Module, adapters: Adapters) -> None:
    """Freeze the model but for the weights that train in full, and add the adapters and the new tokens' rows."""
    whole = set(adapters.whole)
    for name, weight in model.named_parameters():
        weight.requires_grad = name in whole
    # A layer that the model has under several names is changed once.
    for (layer, name), parts in {_owner(model, name): parts for name, parts in adapters.matrices.items()}.items():
        add_adapter(layer, name, parts, adapters.rank, adapters.scale)
    owners = collections.defaultdict(list)
    for layer, name in dict.fromkeys(_owner(model, name) for name in adapters.by_token):
        owners[getattr(layer, name)].append((layer, name))
    for sharing in owners.values():
        add_rows(sharing, range(*adapters.new_ids))


def _owner(model: nn.Module, weight_name: str) -> tuple[nn.Module, str]:
    path, _, name = weight_name.rpartition(".")
    return model.get_submodule(path), name


def _matches(name: str, pattern: str) -> bool:
    """Return whether the pattern, which may have the shell's wildcards, matches whole dot-separated words of `name`."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _frozen(model: nn.Module, cfg: Config) -> tuple[set[Tensor], set[str]]:
    """Return the weights that `--freeze` names as a whole, and the projections of fused layers that it names."""
    weights, fused = dict(model.named_parameters(remove_duplicate=False)), _fused_matrices(model, cfg)
    found: set[Tensor] = set()
    parts: set[str] = set()
    for pattern in cfg.tuning.freeze:
        matching = {weight for name, weight in weights.items() if _matches(name, pattern)}
        named = {part for matrix in fused for part in matrix.parts if _matches(part, pattern)}
        if not matching and not named:
            raise UserError(
                f"--freeze {pattern} matches no weight.{_own_name_hint(pattern)} A pattern is whole words of a name, "
                f"with the wildcards * and [0-5]. The model has: {_listed(weights)}."
            )
        for matrix in fused:
            if not named.isdisjoint(matrix.parts):  # `up` means one projection, although its layer has that name too
                matching.difference_update(model.get_submodule(matrix.layer_name).parameters())
        found |= matching
        parts |= named
    for matrix in fused:
        if parts.issuperset(matrix.parts):
            found.update(model.get_submodule(matrix.layer_name).parameters())
    return found, parts


def _own_name_hint(pattern: str) -> str:
    """Return a sentence on how lmkit spells a pattern that has peft's or transformers' names, or else ""."""
    if pattern == "all-linear":
        return " Without --lora-targets, all linear layers of the blocks get adapters."
    ours = {other: name for name, others in _OTHER_NAMES.items() for other in others}
    spelling = ".".join(ours.get(word, word) for word in pattern.split("."))
    return f" Did you mean {spelling}?" if spelling != pattern else ""


def _fused_matrices(model: nn.Module, cfg: Config) -> list[_Matrix]:
    return [matrix for matrix in _matrices(model, cfg).values() if len(matrix.parts) > 1]


def _matrices(model: nn.Module, cfg: Config) -> dict[str, _Matrix]:
    """Return the linear layers' weights by name, without tied ones."""
    splits = getattr(cfg.model, "family", None) not in _FUSED_FAMILIES
    uses = collections.Counter(weight for layer in model.modules() for weight in layer.parameters(recurse=False))
    projections = _fused_projections(model) if splits else {}
    found = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, nn.Linear | nn.MultiheadAttention):
            continue
        name = "weight" if isinstance(layer, nn.Linear) else "in_proj_weight"
        weight = layer._parameters.get(name)  # a layer with a weight norm has none
        if weight is None or nn.parameter.is_lazy(weight) or uses[weight] > 1:
            continue
        parent = path.rpartition(".")[0]
        parts = {f"{parent}.{part}": rows for part, rows in projections.get(layer, {}).items()}
        if sum(parts.values()) != len(weight):
            parts = {path: len(weight)}
        found[f"{path}.{name}".lstrip(".")] = _Matrix(weight, path, parts)
    return found


def _fused_projections(model: nn.Module) -> dict[nn.Module, dict[str, int]]:
    """Return, for each of the stack's layers that computes several projections, the number of rows of each."""
    fused: dict[nn.Module, dict[str, int]] = {}
    for layer in model.modules():
        if isinstance(layer, Attention):
            queries, keys = layer.heads * layer.head_width, layer.kv_heads * layer.head_width
            for prefix in ("", "global_"):
                if projection := layer._modules.get(f"{prefix}qkv"):
                    fused[projection] = {f"{prefix}q": queries, f"{prefix}k": keys, f"{prefix}v": keys}
        elif isinstance(layer, CrossAttention) and isinstance(layer.kv, nn.Linear):
            fused[layer.kv] = dict.fromkeys(("k", "v"), layer.kv.out_features // 2)
        elif isinstance(layer, Block | FeedForward) and layer.spec.gated and (up := layer._modules.get("up")):
            fused[up] = dict.fromkeys(("gate", "up"), layer.spec.ffn_width)
    return fused


def _chosen_parts(model: nn.Module, matrices: dict[str, _Matrix], options: TuningConfig) -> dict[str, Parts]:
    """Return the parts of each matrix in which `--lora-targets` chooses any."""
    if not matrices:
        raise UserError("--lora-rank adapts pretrained nn.Linear layers, and this model has none. Use --freeze.")
    # A part goes by its own name, and by that of its layer unless another part has that, as `up` does.
    names = {
        part: (part,) if matrix.layer_name in matrix.parts else (part, matrix.layer_name)
        for matrix in matrices.values()
        for part in matrix.parts
    }
    chosen: set[str] = set()
    for pattern in options.lora_targets:
        if not (matching := [part for part in names if any(_matches(name, pattern) for name in names[part])]):
            raise UserError(
                f"--lora-targets {pattern} matches no linear layer.{_own_name_hint(pattern)} "
                f"The model has: {_listed(names)}."
            )
        chosen.update(matching)
    if not options.lora_targets:
        blocks = tuple(f"{name}." for name, layer in model.named_modules() if isinstance(layer, Block))
        chosen = {part for part in names if part.startswith(blocks)} or set(names)
    return {
        name: [(rows, part in chosen) for part, rows in matrix.parts.items()]
        for name, matrix in matrices.items()
        if not chosen.isdisjoint(matrix.parts)
    }


def _token_tables(model: nn.Module, symbols: int) -> set[Tensor]:
    """Return the parameters that have a row for each token: the embeddings, and the output layer with its bias."""
    inside_blocks = {layer for block in model.modules() if isinstance(block, Block) for layer in block.modules()}
    tables: set[Tensor] = set()
    for name, layer in model.named_modules():
        is_table = isinstance(layer, nn.Embedding | nn.Linear | VocabularyHead) and layer not in inside_blocks
        if is_table and not name.endswith(("positions", "segments", "dense", "projection")):
            own = [weight for weight in layer.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
            tables.update(weight for weight in own if weight.shape[:1] == (symbols,))
    return tables


def _listed(names: Iterable[str]) -> str:
    """Join the names for a message. Those that differ only in a layer's number are given once, with `*` for it."""
    kinds = list(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", re.sub(r"\.\d+\.", ".*.", name)) for name in names))
    more = f" and {len(kinds) - _LISTED_NAMES} more" if len(kinds) > _LISTED_NAMES else ""
    return ", ".join(kinds[:_LISTED_NAMES]) + more
