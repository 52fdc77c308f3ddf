"""Reading and writing what sentence-transformers adds to a Hugging Face folder: modules.json and its modules."""

import dataclasses
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.data.tokenizers.huggingface import HUB_PREFIX, huggingface_location, quiet_transformers
from lmkit.interop.huggingface.folder import write_json
from lmkit.messages import notice, warn
from lmkit.models.embedding_spec import DENSE_HEAD, EMBEDDING_SPEC, OWN_TASK, EmbeddingSpec, Pooling
from lmkit.models.heads import named_heads
from lmkit.models.pooling import dense_layers
from lmkit.ownership import note_input
from lmkit.tasks.sentence_embedding.task import SentenceEmbeddingTask
from lmkit.training.loaded import LoadedModel

_MODULES, _MODEL_CONFIG, _TRANSFORMER_CONFIG = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
# For each pooling, its name as `pooling_mode`, and the key that older versions set to true instead.
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_VECTOR = "sentence_embedding"  # the name under which a module reads and writes the pooled vector


class _Obstacle(Exception):
    """Raised for a part of the model that lmkit cannot compute. The message continues "MODEL has"."""


def with_sentence_modules(checkpoint: Checkpoint) -> Checkpoint:
    """Add a sentence-transformers model's pooling, dense layers and prompt to the checkpoint of its transformer.

    Any other model is returned as it is. What lmkit cannot compute is recorded, and refused when texts are embedded,
    so that the transformer still serves other tasks.
    """
    source, heads = checkpoint.source, checkpoint.heads
    if not heads or heads.classes or heads.token_classes or not _file(source, _MODULES):
        return checkpoint
    task: dict[str, Any] = {"_name": "sentence_embedding"}
    weights: dict[str, Tensor] = {}
    try:
        spec, weights = _read_spec(source)
        task["tokens_per_sample"] = _max_length(checkpoint)
    except _Obstacle as obstacle:
        spec = EmbeddingSpec(obstacle=f"{source} has {obstacle}.")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        spec = EmbeddingSpec(obstacle=f"{source} has a damaged {_MODULES} or module config ({error!r}).")
    checkpoint.assets[EMBEDDING_SPEC] = spec.to_bytes()
    if not (spec.obstacle and heads.vocabulary):  # a sparse encoder, say, is of more use as a masked model
        checkpoint.assets[OWN_TASK] = json.dumps(task).encode()
    checkpoint.model |= weights
    checkpoint.heads = dataclasses.replace(heads, named=named_heads(checkpoint.model))
    return checkpoint


def _read_spec(source: str) -> tuple[EmbeddingSpec, dict[str, Tensor]]:
    """Return the model's spec, and the weights of its dense layers under their names in lmkit."""
    modules = _json(source, _MODULES)
    kinds = [
        module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]
        for module in modules
    ]
    normalize = kinds[-1] == "Normalize"
    after_pooling = kinds[2:-1] if normalize else kinds[2:]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind in after_pooling):
        raise _Obstacle(
            f"the modules {', '.join(kinds)}, and lmkit computes only Transformer, Pooling, any number of Dense, and "
            "Normalize, in that order"
        )
    transformer, settings = _json(source, _TRANSFORMER_CONFIG, {}), _json(source, _MODEL_CONFIG, {})
    _require(transformer, "Transformer", transformer_task="feature-extraction", processing_kwargs={})
    _require(transformer, "Transformer", model_args={}, tokenizer_args={}, config_args={})
    _require(settings, "model", truncate_dim=None)
    if "message" in (transformer.get("modality_config") or {}):
        raise _Obstacle("a Transformer module that puts each text into a chat template")
    if normalize:
        config = _json(source, f"{modules[-1]['path']}/config.json", {})
        _require(config, "Normalize", module_input_name=_VECTOR, module_output_name=_VECTOR)
    pooling = _json(source, f"{modules[1]['path']}/config.json")
    folders = [module["path"] for module, kind in zip(modules, kinds, strict=True) if kind == "Dense"]
    prompt_name = settings.get("default_prompt_name")
    spec = EmbeddingSpec(
        _pooling(pooling),
        [_dense_layer(_json(source, f"{folder}/config.json")) for folder in folders],
        normalize,
        settings["prompts"][prompt_name] if prompt_name else "",
        bool(transformer.get("do_lower_case")),
        pooling.get("include_prompt", True),
        {key: settings[key] for key in ("prompts", "similarity_fn_name") if settings.get(key)},
    )
    weights = {}
    for number, folder in enumerate(folders):
        saved = _dense_weights(source, folder)
        for part in ("weight", "bias") if spec.dense[number]["bias"] else ("weight",):
            weights[f"heads.{DENSE_HEAD}.{2 * number}.{part}"] = saved[f"linear.{part}"].float()
    return spec, weights


def _max_length(checkpoint: Checkpoint) -> int:
    """Return `max_seq_length`, which newer versions keep in the tokenizer's config, or the positions if fewer."""
    options = checkpoint.config["model"]
    positions = options.get("max_positions") or options["max_target_positions"]
    of_tokenizer = json.loads(checkpoint.tokenizer_files.get("tokenizer_config.json", b"{}")).get("model_max_length")
    length = _json(checkpoint.source, _TRANSFORMER_CONFIG, {}).get("max_seq_length") or of_tokenizer or positions
    return int(min(length, positions))


def _pooling(config: dict[str, Any]) -> Pooling:
    modes = config.get("pooling_mode") or [key for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for pooling, names in _POOLINGS.items():
        if len(modes) == 1 and modes[0] in names:
            return pooling
    raise _Obstacle(f"the Pooling mode {' + '.join(modes)}, and lmkit has only one of mean, cls, max and lasttoken")


def _dense_layer(config: dict[str, Any]) -> dict[str, Any]:
    _require(config, "Dense", module_input_name=_VECTOR, module_output_name=_VECTOR, use_residual=False)
    function = config.get("activation_function", "torch.nn.Tanh")
    activation = function.rpartition(".")[2]
    if not function.startswith("torch.nn.") or activation not in _ACTIVATIONS:
        raise _Obstacle(f"a Dense module with the activation {function}, and lmkit has {', '.join(_ACTIVATIONS)}")
    sizes = {key: int(config[key]) for key in ("in_features", "out_features")}
    return sizes | {"bias": bool(config.get("bias", True)), "activation": activation}


def _dense_weights(source: str, folder: str) -> dict[str, Tensor]:
    import safetensors.torch

    try:
        if path := _file(source, f"{folder}/model.safetensors"):
            return safetensors.torch.load_file(path)
        if path := _file(source, f"{folder}/pytorch_model.bin"):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        raise _Obstacle(f"damaged weights in its Dense module {folder}") from None
    raise _Obstacle(f"no weights for its Dense module {folder}")


def _require(config: dict[str, Any], module: str, **required: Any) -> None:
    for key, value in required.items():
        if config.get(key) not in (None, value):
            raise _Obstacle(f"{key} = {config[key]!r} in its {module} config, which lmkit has no equivalent of")


def _json(source: str, name: str, default: Any = None) -> Any:
    """Return the content of one of the model's JSON files. Without a `default`, the file is required."""
    if path := _file(source, name):
        return json.loads(path.read_bytes())
    if default is None:
        raise _Obstacle(f"no file {name}, which its {_MODULES} calls for")
    return default


def _file(source: str, name: str) -> Path | None:
    """Return the path of a file of the model, which is downloaded if it is on the hub, or None if there is none."""
    location = huggingface_location(source)
    if not source.startswith(HUB_PREFIX):
        path = Path(location["pretrained_model_name_or_path"], name)
        if not path.is_file():
            return None
        note_input(path)
        return path
    import huggingface_hub

    with quiet_transformers(source):
        try:
            repository = location["pretrained_model_name_or_path"]
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=location["revision"]))
        except huggingface_hub.errors.EntryNotFoundError:
            return None


def write_sentence_modules(loaded: LoadedModel, weights: dict[str, Tensor], folder: Path) -> None:
    """For an embedding model, write the files with which sentence-transformers gives its vectors.

    The dense layers are taken out of the state dict `weights`. The files have the layout that all versions read.
    """
    task = loaded.task
    if not isinstance(task, SentenceEmbeddingTask):
        return
    spec = task.embedding
    if spec.obstacle:
        warn(f"{spec.obstacle} Only its transformer is written.")
        return
    import safetensors.torch

    stack = loaded.model.get_submodule("stack").spec
    pooling: dict[str, Any] = {"word_embedding_dimension": stack.output_width or stack.width}  # type: ignore[union-attr]
    pooling |= {key: name == spec.pooling for name, (_, key) in _POOLINGS.items()}
    if not spec.pools_prompt:
        pooling["include_prompt"] = False
    write_json(folder / "1_Pooling" / "config.json", pooling)
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    for number, (layer, activation) in enumerate(zip(spec.dense, list(dense_layers(spec))[1::2], strict=True)):
        path, prefix = f"{len(modules)}_Dense", f"heads.{DENSE_HEAD}.{2 * number}."
        config = {key: layer[key] for key in ("in_features", "out_features", "bias")}
        config["activation_function"] = f"{type(activation).__module__}.{layer['activation']}"
        write_json(folder / path / "config.json", config)
        names = [name for name in weights if name.startswith(prefix)]
        tensors = {name.replace(prefix, "linear."): weights.pop(name).contiguous() for name in names}
        (folder / path / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
        modules[path] = "Dense"
    if spec.normalize:
        modules[f"{len(modules)}_Normalize"] = "Normalize"
    entries = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(modules.items())
    ]
    write_json(folder / _MODULES, entries)
    write_json(folder / _TRANSFORMER_CONFIG, {"max_seq_length": task.max_positions, "do_lower_case": spec.lower_case})
    write_json(folder / _MODEL_CONFIG, _model_config(spec))
    notice(f"For sentence-transformers, the export has the modules {', '.join(modules.values())}.")


def _model_config(spec: EmbeddingSpec) -> dict[str, Any]:
    prompts, default = dict(spec.exported_keys.get("prompts", {})), None
    if spec.prompt:
        default = next((name for name, prompt in prompts.items() if prompt == spec.prompt), "default")
        prompts[default] = spec.prompt
    return spec.exported_keys | {"prompts": prompts, "default_prompt_name": default}
