"""Running the checks of `lmkit-plugin check`, and collecting their results."""

import functools
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from lmkit.checks import of_batches, of_devices, of_generation
from lmkit.checks.of_runs import Runs
from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.errors import RunError, UserError
from lmkit.messages import unless_repeated


class Verdict(NamedTuple):
    """The result of one check: its name, what it claims, whether that holds, and an explanation."""

    check: str
    claim: str
    result: Literal["ok", "FAILED", "skipped"]
    detail: str = ""


def run_checks(subject: Subject, only: list[str]) -> Iterator[Verdict]:
    """Run the checks that `only` names, or all if it is empty, and yield the result of each."""
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(subject, Path(folder))
        in_process: dict[str, Callable[[Subject], str | None]] = {
            "seed": of_batches.samples_depend_only_on_the_seed,
            "padding": of_batches.padding_changes_no_loss,
            "split": of_batches.a_split_batch_gives_the_same_gradient,
            "causal": of_batches.a_causal_model_cannot_see_ahead,
            "generation": of_generation.generation_equals_full_passes,
            "gradients": of_batches.every_parameter_gets_a_gradient,
            "overfit": of_batches.one_batch_can_be_overfitted,
            "device": of_devices.it_runs_on_an_accelerator,
        }
        checks: dict[str, tuple[str, Callable[[], str | None]]] = {
            **{name: (check.__name__, functools.partial(check, subject)) for name, check in in_process.items()},
            "resume": (runs.a_resume_is_exact.__name__, runs.a_resume_is_exact),
            "ranks": (runs.two_ranks_agree_with_one.__name__, runs.two_ranks_agree_with_one),
        }
        for name, (claim, check) in checks.items():
            if name in only or not only:
                yield Verdict(name, claim.replace("_", " "), *_outcome(check))


def _outcome(check: Callable[[], str | None]) -> tuple[Literal["ok", "FAILED", "skipped"], str]:
    try:
        with unless_repeated(True):
            notes = check()
    except NotApplicable as reason:
        return "skipped", str(reason)
    except (Failed, UserError, RunError) as error:
        return "FAILED", str(error)
    except Exception as error:  # the plugin's own, which must not hide the other checks
        return (
            "FAILED",
            f"It raised an error. Mend this first:\n{''.join(traceback.format_exception(error, limit=-3)).rstrip()}",
        )
    return "ok", notes or ""
