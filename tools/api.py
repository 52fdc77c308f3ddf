"""Writes docs/api.md from the signatures and docstrings of the public names."""

import dataclasses
import functools
import inspect
import re
from typing import Any

import lmkit
from lmkit.config.fields import Option, choices_of, options_of
from tools import members
from tools.members import Attribute, Docstring

_HEAD = """# Python API

This page describes every public name of lmkit. Each is reached as `lmkit.NAME`, and keeps working in later releases.
Anything that is imported from a submodule may change. The [plugin guide](plugins.md) has worked examples.

```python
import lmkit

lmkit.preprocess(trainpref="train.txt", validpref="valid.txt", destdir="my-data")
run = lmkit.train("my-data", task="masked_lm", max_update=2)
model = lmkit.load(run.last_checkpoint)
print(model.extract_features("Some text.").shape)  # [tokens, width]
```

```text
...
Done after update 2. The checkpoints are in checkpoints.
torch.Size([4, 128])
```

A class's entry leaves out what it inherits from a public base class. The attributes of a class whose name ends in
`Config` are also [flags](flags.md); give them by keyword. `Tensor` and `nn` are PyTorch's, and `np` is NumPy.
`make docs` generates this page from the docstrings.
"""
_MAIN = {
    "Running from Python": """
        preprocess train Run validate predict generate score convert summarize load Handle harness_model
    """,
    "Registering parts": """
        register_task register_criterion register_model register_model_architecture register_model_transform option
        UserError
    """,
    "Tasks": "Task TaskConfig Split Heads TextTask TextConfig MaskedLMTask MaskedLMConfig LanguageModelingTask "
    "LanguageModelingConfig",
    "Datasets": "Dataset Batch IGNORE DatasetWrapper BlockDataset TokenBlocks Dictionary",
    "Reading your own files": """
        FilesConfig input_files TextFile TokenizerFactory corpus_of FolderWriter DataFolder IndexedArrays
    """,
    "Losses": """
        Criterion Scores Mean token_loss count_targets target_positions AuxiliaryLoss FrozenModel gather_from_ranks
        keyed_uniform
    """,
    "Models": "Model LanguageModel Encoder EncoderConfig Decoder DecoderConfig",
    "Layers": "Stack StackSpec Layout Attention AttentionContext FeedForward VocabularyHead initialize_normal",
}
_REST = {
    "More base classes of tasks": """
        CorpusTask CorpusConfig MaskingTask Masker MaskingConfig BertPretrainingTask BertPretrainingConfig
        SupervisedTask SupervisedConfig FINE_TUNING_DEFAULTS Predictor
    """,
    "Encoder-decoders": """
        Seq2SeqTask Seq2SeqConfig PairDataset TranslationTask TranslationConfig
        EncoderDecoder EncoderDecoderConfig Source
    """,
    "Question answering by spans": """
        SpanQATask SpanQAConfig SpanExample SpanWindows window_starts SpanCriterion span_losses decode_spans Span
        best_spans answer_scores token_offsets token_spans span_text
    """,
    "File readers": """
        PreprocessConfig TableConfig named_files read_json read_table read_grid whole_text checked_text Findings
    """,
    "Predicting with several models": "register_pipeline",
    "Tokenizers": "register_tokenizer Tokenizer WhitespaceTokenizer",
    "Optimizers, schedules and logs": "register_optimizer register_lr_scheduler Schedule register_reporter Reporter",
    "Other trainers' config files": "register_config_layout ConfigFile",
    "Checkpoints and other model formats": """
        Checkpoint LoadedModel register_converter Converter register_huggingface_family Family BertFamily Link
        block_links require_options huggingface_location quiet_transformers PickleStandIn
    """,
}
_OTHER = "Other helpers"  # the topic of every name that is not listed above

# Constants and type aliases have no docstrings.
VALUES = {
    "Batch": """
        The type of a batch, which is a dict. `batch["net_input"]` holds the model's keyword arguments, such as
        `src_tokens` [batch, length] and `src_lengths` [batch]. `batch["target"]` is padded with `IGNORE`,
        `batch["id"]` holds the samples' indices, and `batch["ntokens"]` is the number of input tokens without padding.
        A dataset makes it of NumPy arrays, and a criterion receives it with tensors on the model's device.
    """,
    "FINE_TUNING_DEFAULTS": "The `defaults` of the built-in fine-tuning tasks, to pass to `register_task`.",
    "IGNORE": "The value of a target that adds nothing to the loss, such as padding. It is PyTorch's `ignore_index`.",
    "TokenizerFactory": """
        The type of `make_tokenizer` in `Task.preprocess`. Call it as `make_tokenizer(lmkit.corpus_of(texts))`. It
        returns the `Tokenizer` that the user's flags ask for, which it trains on the texts if it is a new one.
    """,
}
_SHOWN_WITH_VALUE = ("FINE_TUNING_DEFAULTS", "IGNORE")
_WIDTH = 110  # a longer signature is wrapped


def page() -> str:
    """Return the text of docs/api.md."""
    main = {topic: names.split() for topic, names in _MAIN.items()}
    rest = {topic: names.split() for topic, names in _REST.items()}
    listed = {name for names in (main | rest).values() for name in names}
    rest[_OTHER] = sorted(set(lmkit.__all__) - listed)
    parts = {"What most plugins need": main, "The other names": rest}
    blocks = [_HEAD]
    for title, topics in parts.items():
        rows = [f"| {topic} | {', '.join(map(_link, names))} |" for topic, names in topics.items()]
        blocks.append("\n".join([f"| {title} | |", "|---|---|", *rows]))
    for title, topics in parts.items():
        blocks.append(f"## {title}")
        for topic, names in topics.items():
            blocks.append(f"### {topic}")
            for name in names:
                blocks += [f"#### lmkit.{name}", *_entry(name)]
    return "\n\n".join(_escaped(block.strip()) for block in blocks if block) + "\n"


def undocumented() -> list[str]:
    """Return the public names, methods, properties and attributes that the page has no description for."""
    found = []
    for name in sorted(set(lmkit.__all__) - set(VALUES)):
        value = getattr(lmkit, name)
        if not members.is_ours(value) or not Docstring.of(value).text:
            found.append(name)
        elif inspect.isclass(value):
            for member, method in members.methods(value).items():
                if not Docstring.of(members.function_of(method)).text:
                    found.append(f"{name}.{member}")
            found += [f"{name}.{each.name}" for each in _attributes(value) if not each.description]
    return found


def _escaped(markdown: str) -> str:
    """Keep a token such as <s> from being read as HTML. In code, it needs no escape."""
    return re.sub(r"(`+).*?\1|<", lambda found: found[0] if found[1] else "\\<", markdown, flags=re.DOTALL)


def _link(name: str) -> str:
    return f"[`{name}`](#lmkit{name.lower()})"


def _entry(name: str) -> list[str]:
    value = getattr(lmkit, name)
    if name in VALUES:
        shown = f"```py\n{name} = {value!r}\n```" if name in _SHOWN_WITH_VALUE else ""
        return [shown, inspect.cleandoc(VALUES[name])]
    if name != value.__name__:
        return [f"An earlier name of {_link(value.__name__)}."]
    if inspect.isclass(value):
        return _class(value)
    return [_signature(name, members.parameters(value), members.return_type(value)), *_prose(Docstring.of(value))]


def _signature(name: str, parameters: list[str], returns: str = "") -> str:
    end = f" -> {returns}" if returns else ""
    line = f"{name}({', '.join(parameters)}){end}"
    if len(line) > _WIDTH:
        lines = [""]
        for parameter in parameters:
            if lines[-1] and len(lines[-1] + parameter) > _WIDTH - 4:
                lines.append("")
            lines[-1] += f"{parameter}, "
        line = "\n".join([f"{name}(", *(f"    {each.rstrip()}" for each in lines), f"){end}"])
    return f"```py\n{line}\n```"


def _prose(docstring: Docstring) -> list[str]:
    """Return a docstring's text, its arguments as a list, and what it returns or raises."""
    blocks = [docstring.text]
    if arguments := docstring.entries("Args"):
        blocks.append("\n".join(["Arguments:", *(f"- `{name}`: {text}" for name, text in arguments.items())]))
    for title in ("Returns", "Yields", "Raises"):
        if title in docstring.sections:
            blocks.append(f"{title}: {' '.join(docstring.sections[title].split())}")
    return blocks


def _class(cls: type) -> list[str]:
    blocks = [_constructor(cls), _bases(cls), *_prose(Docstring.of(cls))]
    attributes, methods = _attributes(cls), []
    for name, member in members.methods(cls).items():
        function = members.function_of(member)
        if isinstance(member, property | functools.cached_property):
            text = " ".join(Docstring.of(function).text.split())
            if getattr(member, "__isabstractmethod__", False):
                text += " A subclass must define it."
            attributes.append(Attribute(name, members.return_type(function), description=text))
        else:
            methods.append(_method(cls, name, member))
    if attributes:
        blocks.append(
            "\n".join(["| Attribute | Type | Default | Meaning |", "|---|---|---|---|", *map(_row, attributes)])
        )
    earlier = [f"`{old}` is an earlier name of `{new}`." for old, new in members.old_names(cls).items()]
    return [*blocks, *methods, " ".join(earlier)]


def _attributes(cls: type) -> list[Attribute]:
    if not cls.__name__.endswith("Config"):
        return members.attributes(cls)
    inherited = {name for base in _public_bases(cls) for name in options_of(base)}
    return [_option(option) for name, option in options_of(cls).items() if name not in inherited]


def _constructor(cls: type) -> str:
    if cls.__name__.endswith("Config"):
        return ""
    for owner in filter(members.is_ours, cls.__mro__):
        if "__init__" in {getattr(node, "name", "") for node in members.definition(owner).body}:
            if getattr(owner, "_is_protocol", False):
                return ""
            return _signature(cls.__name__, members.parameters(vars(owner)["__init__"]))
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        defaults = {each.name: each.default for each in members.attributes(cls)}
        names = inspect.signature(cls).parameters
        return _signature(cls.__name__, [f"{name}={defaults[name]}" if defaults[name] else name for name in names])
    return ""


def _public_bases(cls: type) -> list[type]:
    """Return the nearest base classes that are public."""
    public = [base for base in cls.__mro__[1:] if members.is_public(base)]
    return [base for base in public if not any(other is not base and issubclass(other, base) for other in public)]


def _bases(cls: type) -> str:
    bases = [_link(base.__name__) for base in _public_bases(cls)]
    foreign = {"Module": "`nn.Module`", "Exception": "`Exception`", "tuple": "`tuple`"}
    bases = bases or [foreign[base.__name__] for base in cls.__mro__ if base.__name__ in foreign]
    return f"Extends {' and '.join(bases)}." if bases else ""


def _option(option: Option) -> Attribute:
    kind = option.type.__name__ if type(option.type) is type else str(option.type).replace("typing.", "")
    if choices_of(option.type):
        kind = "str"
    default = "" if option.default is dataclasses.MISSING else repr(option.default)
    return Attribute(
        option.name, f"{kind} | None" if option.nullable else kind, default, option.metadata.get("help", "")
    )


def _row(attribute: Attribute) -> str:
    code = [f"`{text}`" if text else "" for text in (attribute.name, attribute.type, attribute.default)]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in [*code, attribute.description]) + " |"


def _method(cls: type, name: str, member: Any) -> str:
    function = members.function_of(member)
    head = f"**`{cls.__name__}.{name}({', '.join(members.parameters(function))}) -> {members.return_type(function)}`**"
    if isinstance(member, classmethod | staticmethod):
        head += f" ({type(member).__name__})"
    if getattr(member, "__isabstractmethod__", False):
        head += " (a subclass must implement it)"
    return "\n\n".join(block for block in [head, *_prose(Docstring.of(function))] if block)
