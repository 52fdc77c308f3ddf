"""`lmkit-eval-lm`"""

import dataclasses
from collections.abc import Sequence

from lmkit.cli.arguments import Arguments
from lmkit.cli.evaluation import Evaluation, evaluation_schema
from lmkit.cli.ranks import on_ranks
from lmkit.config import option
from lmkit.config.flags import CommandLine
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.progress import progress_bar
from lmkit.tasks.base import Split
from lmkit.tasks.language_modeling import LanguageModelingTask


@dataclasses.dataclass
class EvalLMConfig:
    """Perplexity"""

    gen_subset: str = option("test", "the split to score")


LINE = CommandLine(
    "lmkit-eval-lm",
    "Measure a causal model's perplexity. Every token of the split is scored once.\n\n"
    "  lmkit-eval-lm data --path checkpoints/checkpoint_best.pt --gen-subset valid --context-window 64",
    evaluation_schema(eval_lm=EvalLMConfig),
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(LINE, argv)
    if arguments.answer_help(default_task="language_modeling"):
        return 0
    fixed = [Setting("task.shorten_method", "none", "lmkit-eval-lm", optional=True)]
    return on_ranks(
        ["eval-lm", *argv], arguments.early, lambda group: _score(Evaluation.set_up(arguments, group, fixed))
    )


def _score(job: Evaluation) -> int:
    from lmkit.training.validation import Validation

    task, name = job.task, job.sections["eval_lm"].gen_subset
    if not isinstance(task, LanguageModelingTask):
        source = job.checkpoint.source
        raise UserError(f"{source} is for --task {job.cfg.names['task']}, which has no perplexity. Use lmkit-validate.")
    task.scores_bos = False
    validation = Validation(job.cfg, task, name, job.replica.objective.max_positions)
    cfg = task.cfg
    notice(
        f"Protocol: samples of {cfg.tokens_per_sample} tokens, cut by --sample-break-mode "
        f"{cfg.sample_break_mode}, of which "
        f"up to {cfg.context_window} are earlier context. Each token is scored once, end tokens included, "
        "and the first "
        f"follows {task.dictionary[task.dictionary.special('eos')]}. The perplexity is for each token; the "
        "loss is in bits."
    )
    with job.log() as log:
        with progress_bar(name, len(validation.dataset)) as advance:
            figures = validation.run(job.replica, advance)
        protocol = {"tokens_per_sample": cfg.tokens_per_sample, "context_window": cfg.context_window}
        row = {"split": name, "num_updates": job.checkpoint.updates} | figures | {"tokens": figures["sample_size"]}
        log.write(row | protocol | _bits_per_byte(task, name, figures))
    return 0


def _bits_per_byte(task: LanguageModelingTask, name: str, figures: dict[str, float]) -> dict[str, float]:
    """Only if the scored tokens spell out the whole text."""
    recorded = (task.folder(Split(name)).manifest or {}).get("splits", {}).get(name, {})
    if not task.tokenizer.is_lossless or recorded.get("unknown") or "bytes" not in recorded:
        notice("There are no bits per byte, since the tokens do not give back the text exactly.")
    elif recorded["tokens"] != figures["sample_size"]:
        notice(
            f"There are no bits per byte, since {figures['sample_size']:,} of {recorded['tokens']:,} tokens "
            "were scored."
        )
    else:
        return {"bits_per_byte": figures["loss"] * figures["sample_size"] / recorded["bytes"]}
    return {}
