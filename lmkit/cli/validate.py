"""`lmkit-validate`"""

from collections.abc import Sequence

from lmkit.cli.arguments import Arguments
from lmkit.cli.evaluation import Evaluation, evaluation_schema
from lmkit.cli.ranks import on_ranks
from lmkit.config.flags import CommandLine
from lmkit.progress import progress_bar

LINE = CommandLine(
    "lmkit-validate",
    "Score a model on the splits of --valid-subset.\n\n  lmkit-validate data --path checkpoints/checkpoint_best.pt",
    evaluation_schema(),
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(LINE, argv)
    if arguments.answer_help():
        return 0
    return on_ranks(["validate", *argv], arguments.early, lambda group: _validate(Evaluation.set_up(arguments, group)))


def _validate(job: Evaluation) -> int:
    from lmkit.training.validation import validations

    with job.log() as log:
        for validation in validations(job.cfg, job.task, job.replica.objective.max_positions):
            with progress_bar(validation.split.name, len(validation.dataset)) as advance:
                figures = validation.run(job.replica, advance)
            log.write({"split": validation.split.name, "num_updates": job.checkpoint.updates} | figures)
    return 0
