"""The command `lmkit-convert`."""

from collections.abc import Sequence

from lmkit.api.conversion import run_conversion
from lmkit.config.flags import Parser
from lmkit.messages import emit
from lmkit.plugins import import_user_dir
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
        help="the model to read: an lmkit or fairseq checkpoint, a Hugging Face folder, or hf:NAME",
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
    parser.add_argument("--overwrite", action="store_true", help="replace files that DEST already has")
    parser.add_argument(
        "--user-dir", metavar="PATH", action="append", default=[], help="import a plugin from this folder or .py file"
    )
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    options = parser.parse_args(argv)
    for path in options.user_dir:
        import_user_dir(path)
    run_conversion(options.model, options.destination, options.to, options.data, options.overwrite)
    return 0
