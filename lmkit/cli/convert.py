"""The command `lmkit-convert`."""

from collections.abc import Sequence

from lmkit.api.conversion import SCHEMA, run_conversion
from lmkit.api.keywords import import_plugins
from lmkit.config.fields import flag_of
from lmkit.config.flags import Parser
from lmkit.config.resolve import resolve
from lmkit.config.settings import Setting
from lmkit.messages import emit
from lmkit.registry import CONVERTERS


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = Parser(
        "lmkit-convert",
        description="Write a model in another format, with its tokenizer, and check the result against the original.",
        add_help=False,
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="+",
        help="the model to read: an lmkit or fairseq checkpoint, a Hugging Face folder, or hf:NAME; "
        "with --average, several",
    )
    parser.add_argument(
        "destination", metavar="DEST", help="the folder to write; for --to lmkit or fairseq, it may also be a FILE.pt"
    )
    parser.add_argument(
        "--to", metavar="FORMAT", required=True, help=f"the format to write: {', '.join(CONVERTERS.names())}"
    )
    parser.add_argument(
        "--data", metavar="FOLDER", help="for a fairseq checkpoint, the data folder that has its dict.txt"
    )
    parser.add_argument(
        "--base-model",
        metavar="MODEL",
        help="with --to peft, the Hugging Face folder or hf:NAME that the adapter goes onto "
        "(default: the run's --finetune-from-model)",
    )
    parser.add_argument("--average", action="store_true", help="write the mean of the weights of several models")
    for kind, names in (("epoch", "checkpointN.pt"), ("update", "checkpoint_E_N.pt")):
        parser.add_argument(
            f"--num-{kind}-checkpoints",
            metavar="N",
            help=f"MODEL is a save folder; average its last N {kind} checkpoints, which are named {names}",
        )
    parser.add_argument("--overwrite", action="store_true", help="replace files that DEST already has")
    parser.add_argument(
        "--user-dir", metavar="PATH", action="append", default=[], help="import a plugin from this folder or .py file"
    )
    parser.add_argument("--fairseq-dir", metavar="FOLDER", help="use this checkout of fairseq 0.12, such as a fork")
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    values = vars(parser.parse_intermixed_args(argv))
    models, destination = values.pop("model"), values.pop("destination")
    settings = [Setting(name, value, flag_of(name)) for name, value in values.items()]
    options = resolve(SCHEMA, settings).sections["convert"]
    import_plugins(settings)
    run_conversion(models, destination, options)
    return 0
