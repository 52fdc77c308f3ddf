"""`lmkit-harness`: lm-evaluation-harness's own command, with an lmkit model."""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from lmkit.api.evaluation import required_model
from lmkit.config.flags import Parser
from lmkit.errors import UserError, import_extra
from lmkit.messages import emit, results_stream

_DESCRIPTION = """Evaluate a model with lm-evaluation-harness.

  lmkit-harness --path checkpoints/checkpoint_best.pt --tasks lambada_openai,piqa

Every other flag is the harness's own, such as --tasks, --limit, --num_fewshot, --include_path and --output_path.
`lm-eval run --help` lists them."""


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = Parser(
        "lmkit-harness",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--path", metavar="MODEL", help="the model: a checkpoint, a Hugging Face folder or hf:NAME")
    parser.add_argument("--user-dir", metavar="PATH", action="append", help="a plugin that the model needs")
    parser.add_argument("--max-length", metavar="N", type=int, help="read at most N tokens at once (default: all)")
    parser.add_argument("--cpu", action="store_true", help="compute on the CPU, even if there is a GPU")
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    own, others = parser.parse_known_args(argv)
    model = {"path": required_model(own.path), "user_dir": own.user_dir, "max_length": own.max_length}
    if {"--model", "-M"} & {word.partition("=")[0] for word in others}:
        raise UserError("--model chooses another back end of the harness. Drop it, or run lm-eval.")

    harness = import_extra("lm_eval.__main__", "harness", "lmkit-harness")
    importlib.import_module("lmkit.inference.harness_adapter")
    from lmkit.distributed.device import default_device

    given = {key: value for key, value in model.items() if value is not None}
    words = ["--model", "lmkit", "--model_args", json.dumps(given)]
    words += ["--device", str(default_device(own.cpu)), "--batch_size", "auto"]
    original, sys.argv = sys.argv, ["lmkit-harness", "run", *words, *others]  # the harness reads only sys.argv
    try:
        with contextlib.redirect_stdout(results_stream()):
            harness.cli_evaluate()
    except UserError:
        raise
    except (ValueError, NotImplementedError, ConnectionError, FileNotFoundError) as error:
        raise UserError(f"lm-evaluation-harness stopped: {error}") from error
    except SystemExit as stop:  # its parser has printed the mistake
        return int(stop.code or 0)
    finally:
        sys.argv = original
    return 0
