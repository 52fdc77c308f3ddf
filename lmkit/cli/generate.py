"""The command `lmkit-generate`."""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lmkit.api.evaluation import required_model
from lmkit.cli.arguments import Arguments
from lmkit.config import option
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import Schema, resolve
from lmkit.config.schema import CommonConfig, PluginConfig
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.generation.config import with_model_defaults
from lmkit.generation.sampling import Sampling
from lmkit.messages import emit, notice, printable
from lmkit.models.inherited import generation_config
from lmkit.tasks.base import lines_of

if TYPE_CHECKING:
    from lmkit.inference.handle import Handle


@dataclasses.dataclass
class GenerateConfig(PluginConfig):
    """Options for the model, the prompts and the output of lmkit-generate."""

    path: str = option("", "the model: a checkpoint, a Hugging Face folder or hf:NAME; the word --path is optional")
    data: str | None = option(None, "for a fairseq checkpoint, the data folder that has its dict.txt")
    prompt: list[str] = option([], "a text for the model to continue; repeat the flag for several")
    input: str | None = option(None, "a file with a prompt on each line (default without --prompt: standard input)")
    interactive: bool = option(
        False, "read prompts from the keyboard, and continue each at once (default in a terminal)"
    )
    stream: bool = option(False, "print the text while it is being generated (default for one prompt in a terminal)")
    num_samples: int = option(1, "generate N continuations of each prompt", min=1, max=10**6, aliases=("nbest",))
    batch_size: int = option(16, "continue up to N prompts at a time", min=1)
    log_format: Literal["simple", "json"] = option(
        "simple", "simple: print each prompt with its continuation; json: print a JSON object for each"
    )
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    bf16: bool | None = option(None, "compute in bfloat16 on a GPU (default: on if the model was trained in bfloat16)")
    fp16: bool = option(False, "compute in float16 on a GPU")


LINE = CommandLine(
    "lmkit-generate",
    "Continue prompts with a causal model.\n\n"
    '  lmkit-generate --path hf:gpt2 --prompt "Once upon a time" --top-p 0.9 --seed 1',
    Schema({"generate": GenerateConfig, "generation": Sampling}, {}),
    positional="path",
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if arguments.answer_help():
        return 0
    resolved = resolve(LINE.command_schema, arguments.settings())
    cfg: GenerateConfig = resolved.sections["generate"]
    source = required_model(cfg.path)
    model = _load(source, cfg)
    model.prompt_ids("")  # refuses a model that cannot generate
    sampling = with_model_defaults(resolved, generation_config(model.task.assets))
    prompts = [(f"--prompt {number}", text) for number, text in enumerate(cfg.prompt, 1)]
    if cfg.input not in (None, "-"):
        prompts += [
            (f"{cfg.input}, line {number}", text)
            for number, text in TextFile(Path(cfg.input or "").expanduser()).lines()
        ]
    reads_lines = cfg.interactive or cfg.input == "-" or not (prompts or cfg.input)
    if reads_lines and (cfg.interactive or sys.stdin.isatty()):
        _continue(model, prompts, cfg, sampling, streams=True)
        for number, typed in enumerate(_typed_lines(), len(prompts)):
            try:
                _continue(model, [("The prompt", typed)], cfg, sampling, streams=True, first=number)
            except UserError as error:
                notice(str(error))
    else:
        if reads_lines and (piped := sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")):
            prompts += [(f"Standard input, line {number}", text) for number, text in enumerate(lines_of(piped), 1)]
        _continue(model, prompts, cfg, sampling, streams=cfg.stream or (len(prompts) == 1 and sys.stderr.isatty()))
    return 0


def _load(source: str, cfg: GenerateConfig) -> "Handle":
    """Open the model on the best device, with the precision that the flags ask for."""
    from lmkit.distributed.device import Device
    from lmkit.generation.search import cast_linear_layers
    from lmkit.inference.handle import load

    place = Device.choose(CommonConfig(cpu=cfg.cpu, bf16=cfg.bf16, fp16=cfg.fp16)).place
    precision: dict[str, Any] = {}
    if cfg.fp16 or cfg.bf16 is not None:
        precision = {"bf16": bool(cfg.bf16), "fp16": cfg.fp16}
    handle = load(source, device=place, data=cfg.data, **precision)
    cast_linear_layers(handle.model, Device.at(place, handle.cfg.common).dtype)
    return handle


def _typed_lines() -> Iterator[str]:
    notice("Type a prompt. Ctrl-D ends.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def _continue(
    model: "Handle",
    prompts: Iterable[tuple[str, str]],
    cfg: GenerateConfig,
    sampling: Sampling,
    streams: bool,
    first: int = 0,
) -> None:
    """Continue the prompts and print the results. All prompts are checked before any is continued.

    Each prompt is a pair of its place, for messages, and its text. With `streams`, text is printed as it is generated.
    `first` is the number of the first prompt, on which the random draws depend.
    """
    encoded = [(text, _checked(model, place, text)) for place, text in prompts for _ in range(cfg.num_samples)]
    if streams and cfg.log_format != "json":
        for number, (text, ids) in enumerate(encoded, first * cfg.num_samples):
            for piece in itertools.chain([text], model.stream_ids(ids, sampling, number), ["\n"]):
                emit(printable(piece), end="")
        return
    for start in range(0, len(encoded), cfg.batch_size):
        batch = encoded[start : start + cfg.batch_size]
        generated = model.generate_ids([ids for _, ids in batch], sampling, first * cfg.num_samples + start)
        for (text, ids), new in zip(batch, generated, strict=True):
            added = model.continuation(ids, new)
            row = {"prompt": text, "continuation": added, "text": text + added, "ids": new}
            emit(json.dumps(row) if cfg.log_format == "json" else printable(text + added))


def _checked(model: "Handle", place: str, text: str) -> list[int]:
    """Return the prompt's token ids, or raise a `UserError` if it is not UTF-8 or is too long for the model."""
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise UserError(f"{place} is not valid UTF-8. Convert it to that.")
    ids, limit = model.prompt_ids(text), getattr(model.model, "max_positions", None)
    if limit and len(ids) > limit:
        raise UserError(f"{place} has {len(ids)} tokens, and the model takes at most {limit}. Shorten it.")
    return ids
