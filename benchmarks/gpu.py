"""One GPU in bf16, with `--compile`. The targets are for an H100."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import bert
from benchmarks.measure import LMKIT, take_turns
from benchmarks.results import Result, ratio
from benchmarks.training import QUIET, data, transformers

UPDATES, _GPT2_BATCH, _LENGTHS = 20, 64, bert.LENGTHS * 16


def gpu(folder: Path, rounds: int) -> Iterator[Result]:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    common = f"--max-update {UPDATES} --compile --distributed-world-size 1 {QUIET.replace('--cpu', '')}"
    gpt2 = f"{data(folder, 50_257)} --task language_modeling --arch gpt2 --dropout 0 --attention-dropout 0"
    commands = {
        "gpt2": [*LMKIT, "train", *f"{gpt2} --batch-size {_GPT2_BATCH} {common}".split()],
        "lmkit": [*LMKIT, "train", *f"{bert.pairs_flags(folder, _LENGTHS)} {common}".split()],
        "transformers": transformers("bert", UPDATES, len(_LENGTHS), *_LENGTHS),
    }
    runs = take_turns(commands, folder, rounds, gpu=True)
    speeds = [_GPT2_BATCH * 1.024 / run.seconds_per_update for run in runs["gpt2"]]
    yield Result("GPT-2 124M", "thousand tokens a second", speeds, 480)
    ours, theirs = (
        [sum(_LENGTHS) / run.seconds_per_update for run in runs[name]] for name in ("lmkit", "transformers")
    )
    yield ratio("BERT-base", "speed over transformers", ours, theirs, "tokens/s", 2)
