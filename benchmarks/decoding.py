"""Greedy decoding with SmolLM2-135M and beam search with t5-small, beside CTranslate2 in fp32. It downloads both."""

import itertools
import json
import lzma
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.measure import Command, Measurement, fastest, measure, take_turns
from benchmarks.peers import install_ctranslate2, install_transformers
from benchmarks.quality import DATA
from benchmarks.results import SPEED_OVER, Result, ratio

CAUSAL_MODEL, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"
PROMPTS = [
    "The history of the city begins",
    "In 1905, a young clerk in Bern",
    "To bake bread, you first need",
    "The river rises in the hills",
    "A prime number is a number",
    "When the ship reached the harbour,",
    "The most common cause of fire",
    "She opened the letter and read",
]
SENTENCES = 32

# CTranslate2 chooses its matrix library by the CPU's maker, which is not always the fastest choice.
_CTRANSLATE2_LIBRARIES = (["CT2_USE_MKL=0"], ["CT2_USE_MKL=1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM=1"])
_PROGRAM = [sys.executable, Path(__file__).with_name("decoding_sides.py")]


def decode(folder: Path, rounds: int) -> Iterator[Result]:
    """48 greedy tokens for 1 and for 8 prompts."""
    for name, prompts in (("decode, 1 prompt", PROMPTS[:1]), ("decode, 8 prompts", PROMPTS)):
        yield from _race(name, "greedy", CAUSAL_MODEL, prompts, "tokens/s", folder, rounds)


def beam(folder: Path, rounds: int) -> Iterator[Result]:
    """Beam 4 for 32 sentences of Multi30k's test set."""
    with lzma.open(DATA / "translation/multi30k/test_2016_flickr.en.xz", "rt", encoding="utf-8") as lines:
        texts = [f"translate English to German: {line.strip()}" for line in lines][:SENTENCES]
    yield from _race("beam", "beam", TRANSLATOR, texts, "sentences/s", folder, rounds)


def _race(
    name: str, search: str, model: str, texts: Sequence[str], unit: str, folder: Path, rounds: int
) -> Iterator[Result]:
    job = [search, model, json.dumps(texts)]
    commands: dict[str, Command] = {
        "lmkit": [*_PROGRAM, "lmkit", *job],
        "CTranslate2": _fastest_ctranslate2(job, model, len(texts), folder),
    }
    runs = take_turns(commands, folder, rounds)
    speeds = ([run.last_row["speed"] for run in each] for each in runs.values())
    yield ratio(name, SPEED_OVER + "CTranslate2", *speeds, unit)
    yield Result(name, "percent of outputs that are CTranslate2's", list(map(_percent_equal, *runs.values())))


def _fastest_ctranslate2(job: Sequence[str], model: str, texts: int, folder: Path) -> Command:
    """Try each matrix library, with all cores on one batch or with a batch for each, and return the fastest command."""
    install_transformers()
    install_ctranslate2()
    converted = folder / f"{Path(model).name}-ctranslate2"
    if not converted.exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
        measure([*converter, "--model", model, "--output_dir", converted], folder)
    workers = sorted({1, min(os.cpu_count() or 1, texts)})
    commands: list[Command] = [
        ["env", *library, *_PROGRAM, "CTranslate2", *job, converted, str(count)]
        for library, count in itertools.product(_CTRANSLATE2_LIBRARIES, workers)
    ]
    return fastest("CTranslate2", commands, folder, lambda run: run.last_row["speed"])


def _percent_equal(ours: Measurement, theirs: Measurement) -> float:
    pairs = list(zip(ours.last_row["outputs"], theirs.last_row["outputs"], strict=True))
    return 100 * sum(first == second for first, second in pairs) / len(pairs)
