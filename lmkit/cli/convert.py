"""`lmkit-convert`"""

from collections.abc import Sequence

from lmkit.config.flags import Parser
from lmkit.messages import emit, notice
from lmkit.ownership import output_path
from lmkit.plugins import import_installed, import_user_dir
from lmkit.registry import CONVERTERS


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        "lmkit-convert",
        description="Write a model in another format, with its tokenizer, and check the result against the original.",
        add_help=False,
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint of lmkit or fairseq, a Hugging Face folder, or hf:NAME"
    )
    parser.add_argument("destination", metavar="DEST", help="a folder; for lmkit and fairseq, also FILE.pt")
    parser.add_argument("--to", required=True, help=", ".join(CONVERTERS.names()))
    parser.add_argument("--data", help="the folder with the dict.txt of a fairseq checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace files that DEST already has")
    parser.add_argument("--user-dir", action="append", default=[], help="a plugin's folder or .py file")
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    options = parser.parse_args(argv)
    destination = output_path(options.destination, "DEST")
    for path in options.user_dir:
        import_user_dir(path)
    import_installed()
    kind = CONVERTERS[{"hf": "huggingface"}.get(options.to, options.to)].name
    from lmkit.interop import open_model
    from lmkit.interop.export import export
    from lmkit.training.loaded import LoadedModel

    export(LoadedModel.of(open_model(options.model, options.data)), destination, kind, options.overwrite)
    notice(f"Wrote {options.destination}.")
    return 0
