"""What the tests share: running commands, a small corpus, and the places of the optional oracles."""

import contextlib
import dataclasses
import io
import json
import os
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import lmkit
from lmkit.cli import main

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("LMKIT_SHARED") or ROOT.parent / "shared")
FIXTURES = SHARED / "fixtures"
REFERENCE = ROOT / "tests" / "reference"
FAIRSEQ = Path(os.environ.get("LMKIT_FAIRSEQ") or ROOT / ".peers" / "fairseq")

TINY = "--encoder-layers 1 --encoder-embed-dim 16 --tokens-per-sample 16 --batch-size 4 --cpu --log-format json"


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    def rows(self, split=None):
        rows = [json.loads(line) for line in self.out.splitlines()]
        return [row for row in rows if split in (None, row.get("split"))]


def words(*parts):
    """Text is split as a shell would; a path stays whole."""
    return [word for part in parts for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]


def run(*parts, status=0):
    """An lmkit command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(main(words(*parts)), out.getvalue(), err.getvalue())
    assert status in (None, result.status), result.err + result.out
    return result


def refusal(*parts):
    """The message of a command that must fail as a user's mistake."""
    return run(*parts, status=2).err.partition("error: ")[2]


def peak_memory(*parts):
    """The most bytes that Python and NumPy hold at once for an lmkit command, in this process."""
    tracemalloc.start()
    try:
        run(*parts)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def start(*parts, env=None, **how):
    """An lmkit command, in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "lmkit", *words(*parts)], env=os.environ | (env or {}), **pipes | how
    )


def spawn(*parts, status=0, **how):
    process = start(*parts, **how)
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return Result(status, out, err)


def fairseq(command, *parts):
    env = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    done = subprocess.run([FAIRSEQ / "bin" / command, *words(*parts)], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + ("" if command == "python" else done.stderr)


def reference_cases(name):
    """What real fairseq or megatron-core gave, from a JSON file in tests/reference."""
    cases = json.loads((REFERENCE / name).read_text())
    assert cases
    return cases


def prose(lines, seed=0):
    """Sentences in which each word tells much about its neighbours."""
    rng = np.random.default_rng(seed)
    facts = ["cat drinks milk", "dog chews bones", "bee makes honey", "cow eats grass", "owl hunts mice"]
    tails = ["", " at night", " in the morning", " near the café", " every single day of the year"]
    return "".join(f"the {rng.choice(facts)}{rng.choice(tails)} .\n" for _ in range(lines))


def make_data(folder, train, valid=None, flags=""):
    folder = Path(folder)
    files = []
    for split, text in (("train", train), ("valid", valid or train)):
        path = folder.with_name(f"{folder.name}.{split}.txt")
        path.write_text(text, encoding="utf-8")
        files += [f"--{split}pref", path]
    run("preprocess", *files, "--destdir", folder, flags)
    return folder


def saved(path):
    path = Path(path)
    return torch.load(path / "checkpoint_last.pt" if path.is_dir() else path, weights_only=True)


def same_weights(first, second):
    first, second = saved(first)["model"], saved(second)["model"]
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def randomise(module, std=0.2):
    """Biases and norms too, so that a comparison can tell if one is misplaced."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            gain = parameter.ndim == 1 and "norm" in name.lower() and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * std + gain)
    return module


def random_model(data, flags, path="random.pt"):
    """The checkpoint of a small model of which every parameter is random."""
    side = "decoder" if "language_modeling" in flags else "encoder"
    sizes = f"--{side}-layers 2 --{side}-embed-dim 16 --{side}-attention-heads 4 --{side}-ffn-embed-dim 24"
    once = f"--tokens-per-sample 96 --batch-size 1 --max-update 1 --cpu --disable-validation --save-dir {path}.run"
    run("train", Path(data), sizes, once, flags)
    content = saved(f"{path}.run")
    content["model"] = randomise(lmkit.load(f"{path}.run/checkpoint_last.pt").model).state_dict()
    torch.save(content, path)
    return Path(path)
