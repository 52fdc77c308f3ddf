"""Checking an exported folder as its users will run it: through transformers' model, tokenizer and pipeline."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.data.tokenizers.huggingface import huggingface_location, quiet_transformers
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import RunError
from lmkit.interop.comparison import TOLERANCE, compare, compare_pairs, outputs, probe_texts
from lmkit.interop.huggingface.caveats import warn_of_differences
from lmkit.interop.huggingface.folder import auto_class_name, label_names
from lmkit.messages import notice, warn
from lmkit.models.base import hooks_of
from lmkit.models.inherited import MULTI_LABEL, PROBLEM_TYPE, SINGLE_LABEL, problem_type, stop_tokens
from lmkit.tasks.instruction_tuning.task import InstructionTuningTask
from lmkit.training.loaded import LoadedModel

_NAME = "the converted model"


def check_export(loaded: LoadedModel, folder: Path, kind: str, output_head: str | None = None) -> None:
    """Raise a `RunError` unless transformers gets the same ids and outputs from the folder as lmkit does.

    Args:
        loaded: The original model.
        folder: Its export.
        kind: What follows `AutoModelFor` in the exported class, or "" if it has no head.
        output_head: The module of `model.heads` that the exported head was made from, if it is a named head.
    """
    location, tokenizer = huggingface_location(str(folder)), None
    with quiet_transformers(_NAME) as transformers:
        auto = getattr(transformers, auto_class_name(kind))
        model = auto.from_pretrained(**location, dtype=torch.float32)  # half precision would hide small faults
        if loaded.checkpoint.knows_symbols:
            tokenizer = transformers.AutoTokenizer.from_pretrained(**location)
    encode = loaded.task.encode if tokenizer is None else tokenizer.encode

    @torch.no_grad()
    def run_original(ids: Tensor) -> Tensor:
        if output_head is None:
            return outputs(loaded, ids, features_only=not kind)
        features = outputs(loaded, ids, features_only=True)[0]
        logits: Tensor = loaded.model.get_submodule(f"heads.{output_head}")(features)
        return logits.reshape(1, len(features), -1)

    def run_exported(ids: Tensor) -> Tensor:
        output = _outputs(model, ids)
        return output if output_head is None else output.reshape(*ids.shape, -1)  # one logit may have no axis

    compare(loaded, encode, run_original, run_exported, "run by transformers")
    if kind == "CausalLM":
        _compare_stop_tokens(loaded, model)
    if isinstance(loaded.task, InstructionTuningTask) and tokenizer is not None:
        _compare_conversation(loaded.task, tokenizer)
    if kind == "SequenceClassification" and tokenizer is not None:
        _compare_pipeline(loaded, model, tokenizer)
    warn_of_differences(loaded.task)


def check_pair_export(loaded: LoadedModel, folder: Path) -> None:
    """Do the work of `check_export` for an encoder-decoder, whose tokenizer encodes sources and targets."""
    location, tokenizer = huggingface_location(str(folder)), None
    with quiet_transformers(_NAME) as transformers:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(**location, dtype=torch.float32)
        if loaded.checkpoint.knows_symbols:
            tokenizer = transformers.AutoTokenizer.from_pretrained(**location)

    def encode(**text: str) -> list[int]:
        assert tokenizer is not None  # ids are compared only if the symbols are known
        return list(tokenizer(**text, verbose=False)["input_ids"])

    @torch.no_grad()
    def run_exported(source: Tensor, previous: Tensor) -> Tensor:
        logits: Tensor = model(input_ids=source, decoder_input_ids=previous, use_cache=False).logits
        return logits

    sides = (lambda text: encode(text=text), lambda text: encode(text_target=text))
    compare_pairs(loaded, *sides, run_exported, "run by transformers")
    _compare_stop_tokens(loaded, model)


@torch.no_grad()
def _outputs(model: Any, ids: Tensor) -> Tensor:
    """Return a transformers model's logits or hidden states. Start and end logits are stacked, as in lmkit."""
    output = model(input_ids=ids)
    return torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output[0]


def _compare_stop_tokens(loaded: LoadedModel, model: Any) -> None:
    theirs, ours = model.generation_config.eos_token_id, stop_tokens(loaded.task.assets, loaded.task.dictionary)
    if theirs is not None and set(theirs if isinstance(theirs, list) else [theirs]) != set(ours):
        raise RunError(f"The result, run by transformers, stops at {theirs} and not at {ours}. Nothing was written.")


def _compare_conversation(task: InstructionTuningTask, tokenizer: Any) -> None:
    """Raise a `RunError` unless `apply_chat_template` gives a conversation the ids that it has in training."""
    template = task.template
    messages = [*template.example, {"role": "assistant", "content": "Good morning."}]
    with quiet_transformers(_NAME):
        theirs = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    if theirs != (ours := template.encode(messages).ids):
        raise RunError(
            f"The result, run by transformers, gives a conversation the ids {theirs}, and lmkit {ours}. "
            "Nothing was written."
        )


def _compare_pipeline(loaded: LoadedModel, model: Any, tokenizer: Any) -> None:
    """Compare the labels and scores of transformers' pipeline with lmkit's, on texts and a pair, in batches of 2."""
    limit = hooks_of(loaded.model).max_positions
    cutting = {"truncation": True, "max_length": limit} if limit else {}
    texts = probe_texts(loaded)
    inputs: list[Any] = list(texts)
    expected = [_pipeline_scores(loaded, tokenizer.encode(text, **cutting)) for text in texts]

    first, second = texts[0][:12], texts[0][-12:]
    task = loaded.task
    start = [
        *task.special_tokens_around[0],
        *task.tokenizer.encode(as_one_line(first, task.tokenizer)),
        *task.separator,
    ]
    ids = [*start, *task.tokenizer.encode(as_one_line(second, task.tokenizer)), *task.special_tokens_around[1]]
    if tokenizer.encode(first, second) != ids:
        warn(
            "The exported tokenizer joins a pair of texts in another way than lmkit, so only single texts are checked."
        )
    elif not limit or len(ids) <= limit:
        inputs.append({"text": first, "text_pair": second})
        expected.append(_pipeline_scores(loaded, ids, second_segment=len(start)))

    batch_size = 2
    if tokenizer.pad_token_id is None:
        warn("The tokenizer has no token that could pad a batch, so the pipeline takes only one text at a time.")
        batch_size = 1
    with quiet_transformers(_NAME) as transformers:
        pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
        results = pipeline(inputs, batch_size=batch_size, top_k=None, **cutting)
    for ours, result in zip(expected, results, strict=True):
        theirs = {each["label"]: each["score"] for each in result}
        for label, score in ours.items():
            if label not in theirs or not abs(theirs[label] - score) <= TOLERANCE * (1 + abs(score)):
                found = f"{theirs[label]:.4g}" if label in theirs else "no score"
                raise RunError(
                    f"The result, in transformers' pipeline, gives {found} for the label {label!r}, "
                    f"and lmkit {score:.4g}. Nothing was written."
                )
    notice(f"Checked the result in transformers' pipeline, in batches of {batch_size}: the same labels and scores.")


@torch.no_grad()
def _pipeline_scores(loaded: LoadedModel, ids: list[int], second_segment: int | None = None) -> dict[str, float]:
    """Return lmkit's score for each label, as transformers' text-classification pipeline should report it.

    For a pair of texts, `second_segment` is the position in `ids` at which the second text starts.
    """
    inputs = {"src_tokens": torch.tensor([ids]), "src_lengths": torch.tensor([len(ids)])}
    if second_segment is not None:
        inputs["src_segments"] = (torch.arange(len(ids)) >= second_segment).long()[None]
    scores, assets = loaded.model(**inputs)[0][0], loaded.task.assets
    problem = problem_type(assets, len(scores))
    if problem == SINGLE_LABEL:
        scores = scores.softmax(0)
    elif problem == MULTI_LABEL or assets.get(PROBLEM_TYPE) == b"":
        # The pipeline also applies a sigmoid to a single output if the config names no problem type.
        scores = scores.sigmoid()
    labels = label_names(assets, len(scores))
    pairs = sorted(zip(labels, scores.tolist(), strict=True), key=lambda pair: -pair[1])  # the pipeline's order
    return dict(pairs)
