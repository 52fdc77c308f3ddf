"""The command `lmkit-eval-lm`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lmkit.api.evaluation import Evaluation, evaluation_schema
from lmkit.api.ranks import on_ranks
from lmkit.api.request import Outcome, Request
from lmkit.cli.arguments import Arguments
from lmkit.cli.fairseq_decoding import ran_in_fairseq
from lmkit.cli.request import CommandRequest
from lmkit.config import option
from lmkit.config.flags import CommandLine
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.progress import progress_bar
from lmkit.registry import TASKS
from lmkit.tasks.base import Split
from lmkit.tasks.language_modeling import LanguageModelingTask

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint
    from lmkit.distributed.group import Group


@dataclasses.dataclass
class EvalLMConfig:
    """Options for measuring perplexity."""

    gen_subset: str = option("test", "the split whose perplexity is measured")


LINE = CommandLine(
    "lmkit-eval-lm",
    "Measure a causal model's perplexity. Every token of the split is scored once.\n\n"
    "  lmkit-eval-lm data --path checkpoints/checkpoint_best.pt --gen-subset valid --context-window 64",
    evaluation_schema(eval_lm=EvalLMConfig),
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = Arguments(LINE, argv)
    if ran_in_fairseq("eval-lm", arguments) or arguments.answer_help(default_task="language_modeling"):
        return 0
    request = CommandRequest(["eval-lm", *argv], arguments)
    return on_ranks(request, functools.partial(_score_as_rank, request)).status


def _score_as_rank(request: Request, group: "Group") -> Outcome:
    from lmkit.training.validation import Validation

    keep_all_tokens = Setting("task.shorten_method", "none", "lmkit-eval-lm", optional=True)
    no_smoothing = Setting("criterion.label_smoothing", 0.0, "lmkit-eval-lm", optional=True)
    implied = [keep_all_tokens, no_smoothing]
    evaluation = Evaluation.set_up(request, LINE.command_schema, group, implied, adapt=_as_language_model)
    task, split = evaluation.task, evaluation.sections["eval_lm"].gen_subset
    if not isinstance(task, LanguageModelingTask):
        source, task_name = evaluation.checkpoint.source, evaluation.cfg.names["task"]
        raise UserError(f"{source} is for --task {task_name}, which has no perplexity. Use lmkit-validate.")
    task.scores_bos = False
    validation = Validation(evaluation.cfg, task, split, evaluation.replica.objective.max_positions)
    cfg, end_token = task.cfg, task.dictionary[task.dictionary.special("eos")]
    notice(
        f"Protocol: samples of {cfg.tokens_per_sample} tokens, cut by --sample-break-mode {cfg.sample_break_mode}, of "
        f"which up to {cfg.context_window} are earlier context. Each token is scored once, end tokens included, and "
        f"the first follows {end_token}. The perplexity is for each token; the loss is in bits."
    )
    with evaluation.log() as log:
        with progress_bar(split, len(validation.dataset)) as advance:
            metrics = validation.run(evaluation.replica, advance)
        row = {"split": split, "num_updates": evaluation.checkpoint.updates} | metrics
        row |= {"tokens": metrics["sample_size"]}
        row |= {"tokens_per_sample": cfg.tokens_per_sample, "context_window": cfg.context_window}
        log.write(row | _bits_per_byte(task, split, metrics))
    return Outcome()


def _as_language_model(checkpoint: "Checkpoint") -> "Checkpoint":
    """Give an instruction-tuned model the task `language_modeling`, so that it is scored on plain text."""
    name = checkpoint.name("task")
    if name != "instruction_tuning" or not TASKS.is_built_in(name):
        return checkpoint
    task = {"_name": "language_modeling", "tokens_per_sample": checkpoint.config["task"]["tokens_per_sample"]}
    return dataclasses.replace(checkpoint, config={**checkpoint.config, "task": task})


def _bits_per_byte(task: LanguageModelingTask, split: str, metrics: dict[str, float]) -> dict[str, float]:
    """Return {"bits_per_byte": ...} if the scored tokens spell out the whole text, or else say why not and return {}.

    It comes from the perplexity, because `loss` may include other terms than the loss on the tokens.
    """
    recorded = (task.folder(Split(split)).manifest or {}).get("splits", {}).get(split, {})
    scored = metrics["sample_size"]
    if "ppl" not in metrics:
        notice("There are no bits per byte, since the criterion has no loss on the tokens.")
    elif not task.tokenizer.is_lossless or recorded.get("unknown") or "bytes" not in recorded:
        notice("There are no bits per byte, since the tokens do not give back the text exactly.")
    elif recorded["tokens"] != scored:
        notice(f"There are no bits per byte, since {scored:,} of {recorded['tokens']:,} tokens were scored.")
    else:
        return {"bits_per_byte": math.log2(metrics["ppl"]) * scored / recorded["bytes"]}
    return {}
