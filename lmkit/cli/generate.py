"""`lmkit-generate`"""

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
    """Input and output"""

    path: str = option("", "the model; it may also stand alone, without the flag")
    data: str | None = option(None, "the folder with the dict.txt of a fairseq checkpoint")
    prompt: list[str] = option([], "a text to continue; may be repeated")
    input: str | None = option(None, "a file with a prompt on each line (default without --prompt: standard input)")
    interactive: bool = option(False, "answer each line as it is typed (default in a terminal)")
    stream: bool = option(False, "print text as it is made (default for one prompt in a terminal)")
    num_samples: int = option(1, "continuations of each prompt", min=1, max=10**6, aliases=("nbest",))
    batch_size: int = option(16, "prompts that are continued together", min=1)
    log_format: Literal["simple", "json"] = option("simple", "json prints an object for each continuation")
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    bf16: bool | None = option(None, "compute in bfloat16 on a GPU (default: if the model was trained so)")
    fp16: bool = option(False, "compute in float16 on a GPU")


LINE = CommandLine(
    "lmkit-generate",
    "Continue prompts with a causal model.\n\n"
    '  lmkit-generate --path hf:gpt2 --prompt "Once upon a time" --top-p 0.9 --seed 1',
    Schema({"generate": GenerateConfig, "generation": Sampling}, {}),
    positional="path",
)


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(LINE, argv)
    if arguments.answer_help():
        return 0
    resolved = resolve(LINE.command_schema, arguments.settings())
    cfg: GenerateConfig = resolved.sections["generate"]
    source = required_model(cfg.path)
    model = _load(source, cfg)
    model.prompt_ids("")  # refuses a model that cannot generate
    how = with_model_defaults(resolved, generation_config(model.task.assets))
    given = [(f"--prompt {number}", text) for number, text in enumerate(cfg.prompt, 1)]
    if cfg.input not in (None, "-"):
        given += [
            (f"{cfg.input}, line {number}", text)
            for number, text in TextFile(Path(cfg.input or "").expanduser()).lines()
        ]
    reads_lines = cfg.interactive or cfg.input == "-" or not (given or cfg.input)
    if reads_lines and (cfg.interactive or sys.stdin.isatty()):
        _continue(model, given, cfg, how, streams=True)
        for number, typed in enumerate(_typed_lines(), len(given)):
            try:
                _continue(model, [("The prompt", typed)], cfg, how, streams=True, first=number)
            except UserError as error:
                notice(str(error))
    else:
        piped = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if reads_lines else ""
        given += [(f"Standard input, line {n}", text) for n, text in enumerate(lines_of(piped) if piped else (), 1)]
        _continue(model, given, cfg, how, streams=cfg.stream or (len(given) == 1 and sys.stderr.isatty()))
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
    how: Sampling,
    streams: bool,
    first: int = 0,
) -> None:
    """`prompts` are pairs of a place, for messages, and a text. All are checked before any is continued."""
    jobs = [(text, _checked(model, place, text)) for place, text in prompts for _ in range(cfg.num_samples)]
    numbers = itertools.count(first * cfg.num_samples)
    if streams and cfg.log_format != "json":
        for (text, ids), number in zip(jobs, numbers, strict=False):
            for piece in itertools.chain([text], model.stream_ids(ids, how, number), ["\n"]):
                emit(printable(piece), end="")
        return
    for start in range(0, len(jobs), cfg.batch_size):
        batch = jobs[start : start + cfg.batch_size]
        made = model.generate_ids([ids for _, ids in batch], how, first * cfg.num_samples + start)
        for (text, ids), new in zip(batch, made, strict=True):
            added = model.continuation(ids, new)
            row = {"prompt": text, "continuation": added, "text": text + added, "ids": new}
            emit(json.dumps(row) if cfg.log_format == "json" else printable(text + added))


def _checked(model: "Handle", place: str, text: str) -> list[int]:
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise UserError(f"{place} is not valid UTF-8. Convert it to that.")
    ids, limit = model.prompt_ids(text), getattr(model.model, "max_positions", None)
    if limit and len(ids) > limit:
        raise UserError(f"{place} has {len(ids)} tokens, and the model takes at most {limit}. Shorten it.")
    return ids
