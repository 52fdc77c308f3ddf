"""Writes the outcomes of the GPU command as a report in Markdown."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.gpu.parts import FAILURES, Outcome
from benchmarks.gpu.plan import BERT, COMPILED, EAGER, GPT2, MACHINE, PEER, timing_name

MARKER = "<!-- Written by `python -m benchmarks gpu`, which replaces this file when it runs again. -->"
GPT2_TARGET, BERT_TARGET = 480_000, 2  # on an H100: tokens a second, and times the speed of transformers


def is_report(path: Path) -> bool:
    """Return whether the path is a report that this command wrote."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(MARKER)) == MARKER.encode()


def summary(outcomes: Sequence[Outcome]) -> str:
    """Return a sentence that counts the parts by their status."""
    counts = collections.Counter(outcome.status for outcome in outcomes)
    return f"Of {len(outcomes)} parts: {', '.join(f'{count} {status}' for status, count in counts.most_common())}."


def render(outcomes: Sequence[Outcome], seconds: float, budget: float) -> str:
    """Return the report's text. The command took `seconds` of its `budget` of seconds."""
    by_name = {outcome.name: outcome for outcome in outcomes}
    lines = [MARKER, "# lmkit on a GPU", "", f"{summary(outcomes)} They took {seconds:.0f} s of {budget:.0f}.", ""]
    machine = by_name[MACHINE]
    if machine.status == "passed":
        lines += [f"The machine: {machine.text}.", ""]
        if machine.value is None:
            lines += ["**Nothing ran on a GPU.** The models were tiny, so the speeds mean nothing.", ""]
    lines += _speed(by_name, machine.value)
    for heading, statuses in (("Failures", FAILURES), ("Out of time", ("out of time",))):
        if chosen := [outcome for outcome in outcomes if outcome.status in statuses]:
            lines += [f"## {heading}", ""]
            for outcome in chosen:
                lines += [f"- **{outcome.name}**: {outcome.status}. {outcome.text}", ""]
                if outcome.log:
                    lines += ["````", outcome.log, "````", ""]
    lines += ["## All parts", "", "| Part | Outcome | Seconds | Finding |", "|---|---|---|---|"]
    for outcome in outcomes:
        text = outcome.text.replace("|", "\\|")
        lines.append(f"| {outcome.name} | {outcome.status} | {outcome.seconds:.1f} | {text} |")
    return "\n".join(lines) + "\n"


def _speed(outcomes: Mapping[str, Outcome], gpu: str | None) -> list[str]:
    """Return the lines of the section on speed. `gpu` is the GPU's name, or None."""
    lines = ["## Speed", "", "Real tokens a second, on one device.", ""]
    lines += [f"| Model | {EAGER} | {COMPILED} | {PEER}, not compiled |", "|---|---|---|---|"]
    speeds: dict[tuple[str, str], float] = {}
    for model in (GPT2, BERT):
        cells = []
        for toolkit in (EAGER, COMPILED, PEER):
            outcome = outcomes[timing_name(model, toolkit)]
            if outcome.status == "passed":
                speeds[model, toolkit] = outcome.value
            cells.append(f"{outcome.value:,.0f}" if outcome.status == "passed" else outcome.status)
        lines.append(f"| {model} | {' | '.join(cells)} |")

    lines += ["", "| Target on an H100 | Run | Measured | Verdict |", "|---|---|---|---|"]
    for toolkit in (COMPILED, EAGER):
        cells = _against(speeds.get((GPT2, toolkit)), GPT2_TARGET, ",.0f", gpu)
        lines.append(f"| {GPT2} at length 1,024: {GPT2_TARGET:,} tokens a second | {toolkit} | {cells} |")
    for toolkit in (COMPILED, EAGER):
        ours, theirs = speeds.get((BERT, toolkit)), speeds.get((BERT, PEER))
        cells = _against(ours / theirs if ours and theirs else None, BERT_TARGET, ".2f", gpu)
        lines.append(f"| {BERT} with real lengths: {BERT_TARGET} times transformers | {toolkit} | {cells} |")
    return [*lines, ""]


def _against(figure: float | None, target: float, spec: str, gpu: str | None) -> str:
    """Return two table cells: the measured value, and whether it meets the target."""
    if figure is None:
        return "nothing | not judged"
    if gpu is None or "H100" not in gpu:
        return f"{figure:{spec}} | not judged, since this is no H100"
    return f"{figure:{spec}} | {'met' if figure >= target else 'missed'}, at {figure / target:.1%}"
