"""`lmkit-plugin`: start a new plugin, list what is registered, check a plugin, or fetch fairseq for one."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from lmkit.api.training import checkpoint_options, training_settings
from lmkit.bundled import bundled_plugins
from lmkit.cli.arguments import Arguments
from lmkit.cli.request import CommandRequest
from lmkit.cli.scaffold import write_plugin
from lmkit.config import option
from lmkit.config.fields import flag_of
from lmkit.config.flags import CommandLine, Parser
from lmkit.config.resolve import TRAINING, Schema, resolve
from lmkit.config.schema import PluginConfig
from lmkit.errors import UserError, suggestion
from lmkit.messages import emit, notice, printable
from lmkit.plugins import import_installed
from lmkit.registry import PIPELINES, REGISTRIES

_USAGE = """usage: lmkit-plugin ACTION ...

  new NAME           write a working, installable plugin, with a test
  list               show what is registered, and from where
  check ...          given the arguments of lmkit-train, test its task, model and criterion
  install-fairseq    fetch fairseq into lmkit's cache, for plugins that build on its classes"""


CheckName = Literal[
    "seed", "padding", "split", "causal", "generation", "gradients", "overfit", "device", "resume", "ranks"
]


@dataclasses.dataclass
class CheckConfig:
    """Options that choose which checks to run."""

    only: list[CheckName] = option(
        [], f"run only these checks, separated by commas: {', '.join(get_args(CheckName))}; by default all run"
    )


CHECK = CommandLine(
    "lmkit-plugin check",
    "Test a training's task, model and criterion. It saves nothing, and exits with 1 if a check fails.\n\n"
    "  lmkit-plugin check data --user-dir my_plugin --task my_task",
    dataclasses.replace(TRAINING, sections={"check": CheckConfig, **TRAINING.sections}),
    positional="data",
)
_LIST = CommandLine(
    "lmkit-plugin list", "Show what is registered, and from where.", Schema({"common": PluginConfig}, {})
)


def run(argv: Sequence[str]) -> int:
    actions = {"new": _new, "list": _list, "check": _check, "install-fairseq": _install_fairseq}
    if not argv or argv[0] in ("-h", "--help"):
        emit(_USAGE)
        return 0 if argv else 2
    if argv[0] not in actions:
        raise UserError(f"lmkit-plugin has no action {argv[0]!r}.{suggestion(argv[0], actions) or ' See --help.'}")
    return actions[argv[0]](argv[1:])


def _new(argv: Sequence[str]) -> int:
    parser = Parser("lmkit-plugin new", description="Write a working, installable plugin, with a test.", add_help=False)
    parser.add_argument(
        "folder", metavar="NAME", type=Path, help="the folder to make; it names the package and the task"
    )
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    folder = parser.parse_args(argv).folder.expanduser()
    name = write_plugin(folder)
    notice(f"Wrote {folder}. Use it with --user-dir {folder} --task {name}, or install it. See its README.md.")
    return 0


def _list(argv: Sequence[str]) -> int:
    arguments = Arguments(_LIST, argv)
    if arguments.answer_help():
        return 0
    resolve(_LIST.command_schema, arguments.settings())
    import_installed()
    for choices in REGISTRIES:
        emit(f"{choices.kind} ({choices.flag})")
        own = ", ".join(filter(choices.is_built_in, choices.names()))
        emit(
            textwrap.fill(
                f"built in: {own}", 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
            )
        )
        for name in (name for name in choices.names() if not choices.is_built_in(name)):
            emit(printable(f"  {name}: {choices[name].source}"))
    for entry in PIPELINES.plugin_entries():
        emit(printable(f"pipeline (lmkit-predict {flag_of(entry.name)}): {entry.source}"))
    emit(f"\nBundled, for --user-dir: {', '.join(bundled_plugins())}")
    return 0


def _check(argv: Sequence[str]) -> int:
    arguments = Arguments(CHECK, argv)
    if arguments.answer_help(default_task="masked_lm"):
        return 0
    from lmkit.checks.report import run_checks
    from lmkit.checks.subject import Subject
    from lmkit.interop import open_model
    from lmkit.training.launch import Origin

    origin = Origin.fresh(checkpoint_options(arguments.early, arguments.settings), open_model)
    settings = training_settings(CommandRequest(["plugin", "check", *argv], arguments), origin, CHECK.command_schema)
    only = resolve(Schema({"check": CheckConfig}, {}), [s for s in settings if s.name == "only"]).sections["check"].only
    subject, failures = Subject([setting for setting in settings if setting.name != "only"], origin), 0
    for verdict in run_checks(subject, only):
        failures += verdict.result == "FAILED"
        detail = textwrap.indent(f"\n{verdict.detail}", " " * 9) if verdict.detail else ""
        as_json = subject.cfg.common.log_format == "json"
        emit(json.dumps(verdict._asdict()) if as_json else printable(f"{verdict.result:<9}{verdict.claim}{detail}"))
    return int(failures > 0)


def _install_fairseq(argv: Sequence[str]) -> int:
    from lmkit.interop.fairseq_plugins.real import installation

    description = (
        f"Fetch the official fairseq {installation.VERSION} with pip, for plugins that build on its classes. "
        "It goes into LMKIT_CACHE (by default ~/.cache/lmkit), and nothing in your environment changes."
    )
    parser = Parser(installation.COMMAND, description=description, add_help=False)
    if {"-h", "--help"} & set(argv):
        emit(parser.format_help(), end="")
        return 0
    parser.parse_args(argv)
    notice(f"fairseq {installation.VERSION} is in {installation.install()}. To remove it, delete that folder.")
    return 0
