"""The commands. Each is a module with `run(argv)`. `main` calls it, and turns its errors into exit statuses."""

import functools
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from lmkit.distributed.launcher import exit_rank, follow_launcher
from lmkit.errors import RunError, UserError, describe_file_error, suggestion
from lmkit.memory import collect_as_usual, collect_rarely
from lmkit.messages import discard_output, emit, print_error, print_notices, printable, reserved_output
from lmkit.ownership import tracking_inputs
from lmkit.plugins import reporting_fairseq_errors
from lmkit.version import VERSION

COMMANDS = {
    "preprocess": "turn raw files into a data folder",
    "train": "train a model, or resume its training",
    "hydra-train": "train a model, with options from Hydra configs and overrides",
    "validate": "score a model on a split",
    "eval-lm": "measure a causal model's perplexity",
    "harness": "evaluate a model with lm-evaluation-harness",
    "generate": "translate and score a split, or continue prompts",
    "interactive": "translate lines from the keyboard or a file",
    "score": "compare hypotheses with references by BLEU, chrF or ROUGE",
    "predict": "write a model's predictions for raw files",
    "convert": "write a model in the format of Hugging Face, fairseq or lmkit, or average several",
    "summarize": "print the mean and the spread over seeds of many runs' results",
    "plot": "plot the loss and other metrics of runs",
    "inspect": "describe a data folder, a checkpoint or a task's samples",
    "plugin": "write, list or check plugins",
}


def main(argv: Sequence[str]) -> int:
    """Run the command that `argv[0]` names with the arguments after it, and return the exit status."""
    print_notices()
    follow_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reserved_output(), tracking_inputs(), reporting_fairseq_errors():
            return _dispatch(argv)
    except (UserError, RunError) as error:
        if os.environ.get("LMKIT_TRACEBACK"):
            raise
        print_error(f"error: {printable(str(error))}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print_error("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has left, as `head` does
        discard_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except OSError as error:  # a path that is too long, or that the user may not read
        if error.filename is None or os.environ.get("LMKIT_TRACEBACK"):
            raise
        print_error(f"error: {printable(describe_file_error(error))}")
        return 2


def _dispatch(argv: Sequence[str]) -> int:
    if "--version" in argv[:2]:
        emit(f"lmkit {VERSION}")
        return 0
    if not argv or argv[0] in ("-h", "--help"):
        listed = "".join(f"\n  {name:<13}{purpose}" for name, purpose in COMMANDS.items())
        emit(f"usage: python -m lmkit COMMAND ..., or lmkit-COMMAND ...\n{listed}")
        return 0 if argv else 2
    name = argv[0].removeprefix("lmkit-").replace("_", "-")
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}.{suggestion(name, COMMANDS) or ' See --help.'}")
    return int(importlib.import_module(f"lmkit.cli.{name.replace('-', '_')}").run(argv[1:]))


def run_process(argv: Sequence[str]) -> int:
    """Run the command in `argv` and return its exit status, with garbage collection tuned for a fast start and exit.

    The process must exit afterwards.
    """
    collect_rarely()
    status = main(argv)
    collect_as_usual()  # freezes all objects, so that the exit skips a last garbage collection
    if "torch.distributed" in sys.modules and {"RANK", "SLURM_PROCID"} & os.environ.keys():
        exit_rank(status)
    return status


def _script(name: str) -> int:
    return run_process([name, *sys.argv[1:]])


preprocess_command = functools.partial(_script, "preprocess")
train_command = functools.partial(_script, "train")
hydra_train_command = functools.partial(_script, "hydra-train")
validate_command = functools.partial(_script, "validate")
inspect_command = functools.partial(_script, "inspect")
eval_lm_command = functools.partial(_script, "eval-lm")
harness_command = functools.partial(_script, "harness")
generate_command = functools.partial(_script, "generate")
interactive_command = functools.partial(_script, "interactive")
score_command = functools.partial(_script, "score")
convert_command = functools.partial(_script, "convert")
summarize_command = functools.partial(_script, "summarize")
plot_command = functools.partial(_script, "plot")
predict_command = functools.partial(_script, "predict")
plugin_command = functools.partial(_script, "plugin")
