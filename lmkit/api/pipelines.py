"""Plugins' pipelines, which `lmkit-predict --NAME` runs in place of a single model."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from lmkit.api.request import Request
from lmkit.config import option
from lmkit.config.fields import flag_of
from lmkit.config.resolve import Resolved, Schema
from lmkit.config.schema import CommonConfig
from lmkit.distributed.job import find_job
from lmkit.errors import UserError
from lmkit.registry import PIPELINES, Entry


def pipeline_switches() -> type:
    """Return a config dataclass with one on/off option for each pipeline of the imported plugins."""
    fields = [(entry.name, bool, option(False, _summary(entry))) for entry in PIPELINES.plugin_entries()]
    return dataclasses.make_dataclass("Pipelines", fields, namespace={"__doc__": "Pipelines of plugins."})


def _summary(entry: Entry) -> str:
    first_line = (entry.target.__doc__ or "Run this pipeline.").strip().splitlines()[0].removesuffix(".")
    return f"{first_line[0].lower()}{first_line[1:]}; with this flag, --help lists its options"


def chosen_pipeline(request: Request) -> Entry | None:
    """Return the pipeline whose flag the user has given, or None."""
    chosen = [entry for entry in PIPELINES.plugin_entries() if request.turns_on(entry.name)]
    if len(chosen) > 1:
        raise UserError(f"Give only one of {' and '.join(flag_of(entry.name) for entry in chosen)}.")
    return chosen[0] if chosen else None


def pipeline_schema(pipeline: Entry, predict_config: type) -> Schema:
    """Return which options `lmkit-predict` takes when it runs this pipeline."""
    sections = {"predict": predict_config, "pipeline": pipeline.options(), "pipelines": pipeline_switches()}
    return Schema({**sections, "common": CommonConfig}, {})


def pipeline_rows(pipeline: Entry, resolved: Resolved) -> Iterable[dict[str, Any]]:
    """Call the pipeline, and return its predictions."""
    job = find_job()
    if job and job.size > 1:
        raise UserError(f"{flag_of(pipeline.name)} runs in one process, and this job has {job.size} ranks.")
    if "predict.gen_subset" in resolved.given:
        raise UserError(f"--gen-subset is for a data folder, which {flag_of(pipeline.name)} does not read. Drop it.")
    names = [key.removeprefix("common.") for key in sorted(resolved.given) if key.startswith("common.")]
    common = {name: getattr(resolved.sections["common"], name) for name in names}
    rows: Iterable[dict[str, Any]] = pipeline.target(
        resolved.sections["pipeline"], resolved.sections["predict"].input, common
    )
    return rows
