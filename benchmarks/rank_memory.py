"""`python -m benchmarks.rank_memory`: the peak memory of training on CPU ranks, beside `--dry-run`'s estimate.

`sharding` sets a rank of 4 against one process, for 400 million parameters. It needs 12 GB of memory and 20 GB of disk.
`estimates` sets the estimate against the peak, for models of different kinds.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COMMON = "--cpu --disable-validation --no-epoch-checkpoints --log-format json"
LARGE = (
    "data --task language_modeling --decoder-layers 31 --decoder-embed-dim 1024 --decoder-attention-heads 16 "
    "--decoder-ffn-embed-dim 2816 --tokens-per-sample 32 --batch-size 1"
)
SHARDED = "--distributed-world-size 4 --ddp-backend fully_sharded"
MODELS = {
    "small masked, large batch": "data --task masked_lm --arch modernbert_small --batch-size 256",
    "GPT-2, 2 batches an update": "data --task language_modeling --arch gpt2 --tokens-per-sample 256 --batch-size 2 "
    "--update-freq 2",
    "Longformer, recomputed activations": "data --task masked_lm --arch longformer_small --encoder-layers 6 "
    "--tokens-per-sample 4096 --batch-size 4 --checkpoint-activations",
    "deep Llama, recomputed activations": "data --task language_modeling --decoder-layers 12 --decoder-embed-dim 256 "
    "--tokens-per-sample 256 --batch-size 16 --checkpoint-activations",
    "medium masked, Muon": "data --task masked_lm --arch modernbert_medium --optimizer muon --batch-size 24",
    "BERT-base, 2 ranks": "data --task masked_lm --arch bert_base --tokens-per-sample 128 --batch-size 4 "
    "--distributed-world-size 2",
    "a plugin with a model of its own": "data --user-dir replaced_tokens --task replaced_tokens --width 256 "
    "--tokens-per-sample 128 --batch-size 64",
}


def command(line: str) -> tuple[str, int]:
    """Run an lmkit command. Returns its output, and the peak resident bytes of its largest process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, "-m", "lmkit", *shlex.split(line)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"lmkit {line} failed:\n{errors.read()}")
        return output.read(), 1024 * usage.ru_maxrss


def estimate(flags: str) -> int:
    return json.loads(command(f"train {flags} {COMMON} --no-save --save-dir none --dry-run")[0])["memory_bytes"]


def sharding() -> None:
    _, alone = command(f"train {LARGE} {COMMON} --max-update 2 --save-dir whole")
    print(f"one process: {alone / 1e9:.2f} GB (estimate {estimate(LARGE) / 1e9:.2f})", flush=True)
    print(f"estimate for a rank of 4: {estimate(f'{LARGE} {SHARDED}') / 1e9:.2f} GB", flush=True)
    for name, flags in {
        "fresh": "--max-update 2 --save-dir sharded",
        "resumed from shards": "--max-update 4 --save-dir sharded",
        "resumed from one file": "--max-update 4 --save-dir whole",
    }.items():
        _, peak = command(f"train {LARGE} {SHARDED} {COMMON} {flags}")
        print(f"a rank of 4, {name}: {peak / 1e9:.2f} GB, {peak / alone:.0%} of one process", flush=True)


def estimates() -> None:
    for name, flags in MODELS.items():
        expected, (_, peak) = estimate(flags), command(f"train {flags} {COMMON} --no-save --max-update 3")
        print(
            f"{name}: estimate {expected / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, {expected / peak - 1:+.0%}",
            flush=True,
        )


def main() -> None:
    parts = {"sharding": sharding, "estimates": estimates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    chosen = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        words = np.random.default_rng(0).integers(8000, size=(2000, 100))
        Path("text.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in words))
        command("preprocess --trainpref text.txt --destdir data")
        chosen()


if __name__ == "__main__":
    main()
