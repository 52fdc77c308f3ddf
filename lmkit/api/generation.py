"""`lmkit.generate`, and the work of `lmkit-generate`: it decodes a split of a data folder, or else prompts."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from lmkit.api.chatting import chat_with
from lmkit.api.decoding import (
    DecodingConfig,
    Output,
    Row,
    SourceConfig,
    open_models,
    refuse_given,
    resolve_decoding,
)
from lmkit.api.fairseq_commands import needs_fairseq, run_in_fairseq
from lmkit.api.isolation import call_isolated
from lmkit.api.keywords import KeywordRequest
from lmkit.api.prompts import PromptConfig, answer_prompts
from lmkit.api.request import Outcome
from lmkit.api.scoring import ScoringConfig
from lmkit.api.splits import SplitConfig, decode_split
from lmkit.config.resolve import Schema
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.inference.outside_tokens import OutsideTokensConfig
from lmkit.messages import notice
from lmkit.tasks.common.seq2seq import Seq2SeqTask

SCHEMA = Schema(
    {
        "generate": DecodingConfig,
        "generation": Search,
        "split": SplitConfig,
        "scoring": ScoringConfig,
        "prompts": PromptConfig,
        "sources": SourceConfig,
        "text": OutsideTokensConfig,
    },
    {},
)


def generate(data: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
    """Translate a split of a data folder and score the result, or generate text for prompts. Returns a dict.

    Its key "outputs" lists a dict for each sentence or prompt, whose "text" is the result. For a split with references,
    it also has the score in percent, such as "bleu", and the metric's "signature". With `quiet=True` or `results_path`,
    a split's outputs are not kept, so that they need not fit in memory.

    Args:
        data: The data folder. Without it, `prompt` or `input` gives the texts.
        **options: The flags of `lmkit-generate`, with underscores. `path` is the model, or a list for an ensemble, and
            is required. For a model of the real fairseq's classes, they are the flags of fairseq-generate.

    Raises:
        UserError: An option, the model or the data is wrong.
    """
    if data is not None:
        options["data"] = data
    if isinstance(options.get("path"), list | tuple):
        options["path"] = ":".join(map(str, options["path"]))
    if isinstance(options.get("prompt"), str):
        options["prompt"] = [options["prompt"]]

    def work() -> Outcome:
        rows: list[Row] = []
        request = KeywordRequest("generate", options)
        if needs_fairseq(request.early):
            result = run_in_fairseq("generate", request.early, [], request.early, rows=rows)
        else:
            result = run_generation(request.settings(SCHEMA), rows=rows)
        return Outcome(value=result | {"outputs": rows})

    return dict(call_isolated(work))


def run_generation(
    settings: Sequence[Setting], print_line: Callable[[str], None] | None = None, rows: list[Row] | None = None
) -> Row:
    """Decode what the settings ask for. Returns the result for a split, and an empty dict for prompts.

    A command gives `print_line`, which gets the lines of the output. A Python caller gives `rows`, which collects them.
    """
    resolved = resolve_decoding(SCHEMA, settings)
    cfg: DecodingConfig = resolved.sections["generate"]
    prompts: PromptConfig = resolved.sections["prompts"]
    output = Output(print_line, cfg.log_format == "json", rows)
    handle = open_models(resolved)
    has_prompts = bool(prompts.prompt or prompts.input or prompts.interactive or prompts.chat)

    if not isinstance(handle.task, Seq2SeqTask):
        handle.prompt_ids("")  # refuses a model that cannot generate
        reason = f"is for an encoder-decoder, and {cfg.path} is a causal model, which continues prompts. Remove it."
        refuse_given(resolved, ["split", "scoring", "sources", "text"], reason)
        if cfg.data and not has_prompts:
            notice(f"A causal model continues prompts, not the splits of {cfg.data}. Reading standard input.")
    elif cfg.data and not has_prompts:
        refuse_given(resolved, ["prompts"], "is for prompts, not for a split. For several outputs, use --nbest.")
        return decode_split(handle, resolved, output)
    else:
        reason = "is for a split. Name a data folder and no prompts, as in: lmkit-generate DATA --path MODEL"
        refuse_given(resolved, ["split", "scoring"], reason)
    if prompts.num_samples > 1 and resolved.sections["generation"].nbest > 1:
        raise UserError("--num-samples and --nbest both give the number of outputs. Keep one.")
    if prompts.chat:
        chat_with(handle, resolved, output)
    else:
        answer_prompts(handle, resolved, output)
    return {}
