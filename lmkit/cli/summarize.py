"""The command `lmkit-summarize`."""

from collections.abc import Sequence

from lmkit.api.sweeps.summary import run_summary
from lmkit.api.sweeps.table import print_table
from lmkit.config.flags import Parser
from lmkit.messages import emit


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = Parser(
        "lmkit-summarize",
        description="Print a table of many runs, with a row for each setting. It has the mean and the standard "
        "deviation over seeds of the validation metrics at the best checkpoint.",
        add_help=False,
    )
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="a folder that holds save folders, at any depth")
    parser.add_argument("--output", "-o", metavar="FILE", help="also write the table into this .csv file")
    parser.add_argument(
        "--log-format",
        choices=("simple", "json"),
        default="simple",
        help="simple prints a table of text (the default), and json one JSON object for each setting",
    )
    parser.add_argument(
        "--user-dir", metavar="PATH", action="append", help="has no effect, since the table needs no plugin"
    )
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    options = parser.parse_intermixed_args(argv)
    print_table(run_summary(options.folders, options.output), options.log_format == "json")
    return 0
