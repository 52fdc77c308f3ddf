"""The command `lmkit-hydra-train`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lmkit.api.keywords import import_plugins
from lmkit.api.sweeps.sweep import Sweep
from lmkit.api.training import checkpoint_options, run_training
from lmkit.bundled import locate
from lmkit.cli.request import CommandRequest
from lmkit.config.flags import Parser
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.schema import CheckpointConfig
from lmkit.config.settings import Setting, last_value
from lmkit.distributed.job import find_job
from lmkit.errors import RunError, UserError
from lmkit.messages import emit, notice, print_error, printable
from lmkit.ownership import output_path

if TYPE_CHECKING:
    from lmkit.config.composition import SweepJob

_SIGNALLED = 128  # a run that a signal has stopped exits with this status plus the signal's number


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
        "--multirun",
        "-m",
        action="store_true",
        help="sweep: with option=a,b,c, train once for each value, and end with a table of the results",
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
    chosen = {number: job for number, job in enumerate(jobs, 1) if arguments.job in (None, number)}
    requests = []
    for number, job in chosen.items():
        settings = [*job.settings, *plugins]
        import_plugins(settings)
        if job.label:
            settings += _own_folders(settings, job.label)
        requests.append(CommandRequest(["hydra-train", *argv, "--job", str(number)], settings))

    is_sweep = arguments.job is None and bool(jobs[0].label)
    if is_sweep and not arguments.cfg and not any(_saving(request.early).dry_run for request in requests):
        return _run_sweep(jobs, requests)
    for number, request in zip(chosen, requests, strict=True):
        if is_sweep:
            _announce(number, jobs)
        if arguments.cfg:
            emit(yaml.safe_dump(resolve(TRAINING, request.early).config().to_dict(), sort_keys=False), end="")
        elif status := run_training(request).status:
            return status
    return 0


def _announce(number: int, jobs: Sequence["SweepJob"]) -> None:
    notice(f"Job {number} of {len(jobs)}: {jobs[number - 1].label}")


def _saving(settings: Sequence[Setting]) -> CheckpointConfig:
    return checkpoint_options(settings, lambda inherited: settings)


def _run_sweep(jobs: Sequence["SweepJob"], requests: Sequence[CommandRequest]) -> int:
    """Train each job, and end with the table of results. Returns the exit status of the first job that has failed."""
    folders = [output_path(_saving(request.early).save_dir, "checkpoint.save_dir") for request in requests]
    sweep = Sweep(folders, [job.swept for job in jobs])
    outer = find_job()  # under torchrun or srun, every process runs this command
    is_first, is_alone = outer is None or outer.rank == 0, outer is None or outer.size == 1
    first_failure = 0
    try:
        for index, request in enumerate(requests):
            _announce(index + 1, jobs)
            try:
                status = run_training(request).status
                error = f"Its ranks exited with status {status}." if 0 < status < _SIGNALLED else ""
            except (UserError, RunError) as failure:
                status, error = 2 if isinstance(failure, UserError) else 1, str(failure)
                if os.environ.get("LMKIT_TRACEBACK") or not is_alone:
                    raise
                print_error(f"error: {printable(error)}")
            if status == 2 and not sweep.has_started:  # the mistake is most likely in every job
                return status
            if is_first:
                sweep.note_end(index, error)
            if status >= _SIGNALLED or (status and not is_alone):
                return status
            first_failure = first_failure or status
    finally:
        if is_first and sweep.has_started:
            sweep.report(as_json=str(last_value(requests[0].early, "common.log_format")).lower() == "json")
    return first_failure


def _own_folders(settings: Sequence[Setting], label: str) -> list[Setting]:
    """Return the settings that give a sweep's job its own sub-folders, named after its `label` such as "lr=0.1"."""
    if re.search(r"\bsave_dir=", label):
        return []
    name = re.sub(r"[^\w.,=+-]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), label)
    if len(name.encode()) > 255:
        raise UserError(f"The job {label} is too long to name a folder. Sweep over fewer or shorter options.")
    folders = {
        "checkpoint.save_dir": _saving(settings).save_dir,
        "common.tensorboard_logdir": last_value(settings, "common.tensorboard_logdir"),
    }
    return [Setting(key, f"{path}/{name}", key, interpolate=True) for key, path in folders.items() if path]
