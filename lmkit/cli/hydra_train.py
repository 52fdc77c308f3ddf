"""The command `lmkit-hydra-train`."""

import re
from collections.abc import Sequence
from pathlib import Path

from lmkit.api.keywords import import_plugins
from lmkit.api.training import checkpoint_options, run_training
from lmkit.bundled import locate
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import Parser
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.messages import emit, notice


def _parser() -> Parser:
    parser = Parser(
        "lmkit-hydra-train",
        description="lmkit-train, configured through Hydra. Every flag of lmkit-train is an override here: "
        "--max-update 100 is optimization.max_update=100, or just max_update=100.",
        add_help=False,
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="section.option=value",
        help="set an option, as in task.data=data or task=masked_lm",
    )
    parser.add_argument(
        "--config-dir",
        "-cd",
        "--config-path",
        "-cp",
        metavar="FOLDER",
        type=locate,
        help="the folder of the YAML config files",
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="the name of the main config file, without .yaml")
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="sweep: with option=a,b,c, train once for each value"
    )
    parser.add_argument(
        "--user-dir", metavar="PATH", action="append", help="import a plugin from this folder or .py file"
    )
    parser.add_argument(
        "--cfg", "-c", nargs="?", const="job", help="print the config with all defaults filled in, instead of training"
    )
    parser.add_argument(
        "--job", metavar="N", type=int, help="with --multirun, train only the Nth combination of values, from 1"
    )
    parser.add_argument("--help", "-h", action="store_true", help="print this help")
    return parser


def run(argv: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if arguments.help:
        emit(parser.format_help(), end="")
        return 0
    import yaml

    from lmkit.config.composition import compose_jobs

    folder = arguments.config_dir or (Path() if arguments.config_name else None)
    jobs = compose_jobs(folder, arguments.config_name, arguments.overrides, arguments.multirun)
    if arguments.job is not None and not 1 <= arguments.job <= len(jobs):
        raise UserError(f"--job is {arguments.job}, and there are {len(jobs)} jobs.")
    plugins = [Setting("user_dir", arguments.user_dir, "--user-dir")] if arguments.user_dir else []
    for number, job in enumerate(jobs, 1):
        if arguments.job not in (None, number):
            continue
        settings = [*job.settings, *plugins]
        import_plugins(settings)
        if job.label:
            if arguments.job is None:
                notice(f"Job {number} of {len(jobs)}: {job.label}")
            settings += _own_folders(settings, job.label)
        if arguments.cfg:
            emit(yaml.safe_dump(resolve(TRAINING, settings).config().to_dict(), sort_keys=False), end="")
            continue
        outcome = run_training(CommandRequest(["hydra-train", *argv, "--job", str(number)], settings))
        if outcome.status:
            return outcome.status
    return 0


def _own_folders(settings: Sequence[Setting], label: str) -> list[Setting]:
    """Return the settings that give a sweep's job its own sub-folders, named after its `label` such as "lr=0.1"."""
    if re.search(r"\bsave_dir=", label):
        return []
    name = re.sub(r"[^\w.,=+-]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), label)
    if len(name.encode()) > 255:
        raise UserError(f"The job {label} is too long to name a folder. Sweep over fewer or shorter options.")
    folders = {
        "checkpoint.save_dir": checkpoint_options(settings, lambda inherited: settings).save_dir,
        "common.tensorboard_logdir": last_value(settings, "common.tensorboard_logdir"),
    }
    return [Setting(key, f"{path}/{name}", key, interpolate=True) for key, path in folders.items() if path]
