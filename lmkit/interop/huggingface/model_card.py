"""The model card of an export to Hugging Face: a README.md with what the checkpoint records of its training.

A card is made to be published. So it names files without their folders, and leaves out options that hold free text,
which could be a path or a secret.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from lmkit.checkpoint.averaging import is_average
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.own_checkpoints import LAST
from lmkit.config.fields import choices_of, options_of
from lmkit.data.tokenizers.huggingface import HUB_PREFIX
from lmkit.interop.peft_usage import usage_blocks
from lmkit.messages import printable
from lmkit.models.heads import LABELS
from lmkit.training.loaded import LoadedModel
from lmkit.version import VERSION

CARD = "README.md"

_LISTED_LABELS = 200  # at most
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@.*)?", re.ASCII)
_PLAIN_WORD = re.compile(r"[\w.,:*?!\[\]+@-]*", re.ASCII)
# The hub's name for the use of each kind of transformers class.
_PIPELINES = {
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}
# The card has all options of these sections,
_WHOLE_SECTIONS = (
    "task",
    "model",
    "model_transform",
    "tuning",
    "criterion",
    "optimization",
    "optimizer",
    "lr_scheduler",
)
# and these options of the others.
_SOME_OPTIONS = {
    "common": ("seed",),
    "dataset": ("batch_size", "max_tokens", "max_valid_steps", "skip_invalid_size_inputs_valid_test"),
    "distributed_training": ("distributed_world_size",),
    "checkpoint": ("best_checkpoint_metric", "patience"),
}
# These options hold text, but only names within the model or the data.
_NAMES = ("_name", "best_checkpoint_metric", "freeze", "lora_targets", "source_lang", "target_lang")


def write_card(loaded: LoadedModel, folder: Path) -> None:
    """Write the card into a folder that already has the exported model, or its adapter."""
    checkpoint = loaded.checkpoint
    is_trained = {"optimization", "checkpoint"} <= checkpoint.config.keys()
    blocks = [
        f"---\n{yaml.safe_dump(_metadata(checkpoint, folder, is_trained), sort_keys=False)}---",
        "# Model card",
        _introduction(checkpoint, is_trained),
        *usage_blocks(folder),
    ]
    if len(labels := json.loads(loaded.task.assets.get(LABELS, b"[]"))) > 1:  # a regression has one
        blocks += ["## Labels", _labels(labels)]
    if is_trained:
        blocks += ["## Data", _data(checkpoint)]
    blocks += ["## Results", _results(checkpoint, is_trained)]
    if is_trained:
        blocks += ["## Settings", *_settings(loaded)]
    text = "\n\n".join(blocks).encode() + b"\n\n"
    (folder / CARD).write_bytes(text + _signature(text))


def is_unedited_card(path: Path) -> bool:
    """Return whether `write_card` wrote this file, and nobody has changed it since."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    text = content[: content.rfind(b"<!--")]
    return content == text + _signature(text)


def _signature(text: bytes) -> bytes:
    checksum = hashlib.sha256(text).hexdigest()[:16]
    return f"<!-- lmkit replaces this card only as long as it is unedited. Checksum: {checksum} -->\n".encode()


def _metadata(checkpoint: Checkpoint, folder: Path, is_trained: bool) -> dict[str, Any]:
    """Return the front matter, which the hub reads."""
    metadata: dict[str, Any] = {"library_name": "transformers"}
    if (folder / "adapter_config.json").exists():
        metadata["library_name"] = "peft"
    elif (folder / "modules.json").exists():
        metadata = {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
    elif (folder / "config.json").exists():
        classes = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
        if tags := [tag for ending, tag in _PIPELINES.items() if classes[0].endswith(ending)]:
            metadata["pipeline_tag"] = tags[0]
    if is_trained and not is_average(checkpoint) and (base := _hub_name(_start_of(checkpoint) or "")):
        metadata["base_model"] = base
    return metadata | {"tags": ["lmkit"]}


def _start_of(checkpoint: Checkpoint) -> str | None:
    """Return the model that the run started from, as the user has named it."""
    options = checkpoint.config["checkpoint"]
    restored = options.get("restore_file")
    return options.get("finetune_from_model") or (None if restored == LAST else restored)


def _hub_name(source: str) -> str | None:
    match = _HUB_NAME.fullmatch(source.removeprefix(HUB_PREFIX)) if source.startswith(HUB_PREFIX) else None
    return match[1] if match else None


def _model_name(source: str) -> str:
    if name := _hub_name(source):
        revision = source.partition("@")[2]
        return f"[{_code(name)}](https://huggingface.co/{name})" + (f" at {_code(revision)}" if revision else "")
    return f"the local model {_code(_last_part(source))}"


def _introduction(checkpoint: Checkpoint, is_trained: bool) -> str:
    sentences = [f"lmkit {VERSION} has written this model."]
    if is_average(checkpoint):
        sentences.append(f"Its weights are the mean of {len(checkpoint.config['average']['sources'])} models.")
        if is_trained:
            sentences.append("The rest of this card describes the last of them.")
    elif not is_trained:
        sentences.append(f"It was converted from {_model_name(checkpoint.source)}.")
    if is_trained:
        count = checkpoint.updates
        length = f" for {count:,} update{'' if count == 1 else 's'}" if count else ""
        start = _start_of(checkpoint)
        origin = f", starting from {_model_name(start)}." if start else ". The checkpoint records no base model."
        sentences.append(f"It was trained on the task {_code(checkpoint.name('task') or '')}{length}{origin}")
    return " ".join(sentences)


def _labels(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_LABELS:,} more" if len(names) > _LISTED_LABELS else ""
    listed = ", ".join(_code(str(name)) for name in names[:_LISTED_LABELS])
    return f"The model has {len(names):,} labels, in the order of its outputs: {listed}{more}."


def _data(checkpoint: Checkpoint) -> str:
    lines = []
    if data := checkpoint.config["task"].get("data"):
        lines.append(f"- Data folder: {', '.join(_code(_last_part(each)) for each in str(data).split(':'))}")
    for split, recorded in checkpoint.training.get("splits", {}).items():
        facts = []
        if "sequences" in recorded:
            tokens = f" with {recorded['tokens']:,} tokens" if "tokens" in recorded else ""
            facts.append(f"{recorded['sequences']:,} sequences{tokens}")
        if files := recorded["files"]:
            more = f" and {len(files) - 10:,} more files" if len(files) > 10 else ""
            facts.append(f"from {', '.join(map(_code, files[:10]))}{more}")
        if facts:
            lines.append(f"- Split {_code(split)}: {', '.join(facts)}")
    if isinstance(few_shot := checkpoint.config["task"].get("few_shot"), int):
        lines.append(f"- Training used only {few_shot:,} of the examples.")
    return "\n".join(lines) or "The checkpoint does not record its data."


def _results(checkpoint: Checkpoint, is_trained: bool) -> str:
    """Return the table of the validation that the run has made on exactly these weights."""
    if is_average(checkpoint):
        return "None are recorded: the results of the averaged models do not hold for their mean."
    results: dict[str, dict[str, float]] = checkpoint.training.get("results", {})
    if not is_trained or not results:
        return "None are recorded for these weights."
    rows = [["Split", "Metric", "Value"], ["---", "---", "---:"]]
    for split, metrics in results.items():
        rows += [[_code(split), _code(name), f"{value:.5g}"] for name, value in metrics.items()]
    table = "\n".join(f"| {' | '.join(_in_table(cell) for cell in row)} |" for row in rows)
    batches = checkpoint.config.get("dataset", {}).get("max_valid_steps")
    part = f", on at most {batches:,} batches of each split" if batches else ""
    return (
        f"lmkit measured these weights during training, after update {checkpoint.updates:,}{part}. `loss` is in bits. "
        f"The run may have chosen this checkpoint by these scores, so other data may give worse ones.\n\n{table}"
    )


def _settings(loaded: LoadedModel) -> Iterator[str]:
    """Yield the run's options as a block of YAML, and a sentence on those that are left out."""
    shown: dict[str, dict[str, Any]] = {}
    hidden = []
    for section in (*_WHOLE_SECTIONS, *_SOME_OPTIONS):
        options, choices = loaded.checkpoint.config.get(section, {}), _options_with_choices(loaded, section)
        for name, value in options.items():
            if name not in _SOME_OPTIONS.get(section, options) or name == "data" or value in (None, "", [], {}):
                continue
            if _PLAIN_WORD.fullmatch(name) and _is_public(value, may_be_text=name in _NAMES or name in choices):
                shown.setdefault(section, {})[name] = value
            else:
                hidden.append(f"{section}.{name}")
    yield "These were the run's options when it saved the checkpoint."
    yield f"```yaml\n{yaml.safe_dump(shown, sort_keys=False, default_flow_style=False)}```"
    if hidden:
        yield f"Options that hold free text or paths are left out: {', '.join(map(_code, hidden))}."


def _options_with_choices(loaded: LoadedModel, section: str) -> set[str]:
    """Return the section's options whose value is one of a fixed list."""
    config = getattr(loaded.cfg, section, None)
    if config is None:
        return set()
    config_class: type = type(config)
    return {name for name, option in options_of(config_class).items() if choices_of(option.type)}


def _is_public(value: Any, may_be_text: bool) -> bool:
    """Return whether a value consists of numbers and switches, and if `may_be_text`, of plain words."""
    if isinstance(value, Mapping):
        return all(_is_public(key, True) and _is_public(item, may_be_text) for key, item in value.items())
    if isinstance(value, list):
        return all(_is_public(item, may_be_text) for item in value)
    if isinstance(value, str):
        return may_be_text and bool(_PLAIN_WORD.fullmatch(value))
    return value is None or isinstance(value, int | float)


def _last_part(path: str) -> str:
    return PurePath(path).name or "."


def _code(text: str) -> str:
    """Return a text as a code span of Markdown, in which no markup applies."""
    text = printable(text).replace("\n", "\\n")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _in_table(cell: str) -> str:
    return cell.replace("|", "\\|")
