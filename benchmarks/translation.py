"""Training Transformer-Tiny on Multi30k, and decoding its test set. The data lies under $LMKIT_SHARED/data."""

import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import LMKIT, WARM_UP, Command, Measurement, fastest, gigaflop_of, measure, take_turns
from benchmarks.peers import ROOT, fairseq_bin
from benchmarks.quality import DATA
from benchmarks.results import SPEED_OVER, Result, ratio
from benchmarks.training import QUIET, matmul_share, race

UPDATES, BEAM = 20, 5
BATCH_SIZES = (64, 256, 1000)  # of decoding; each toolkit gets the one with which it is fastest

_TEXT, _BINARY = "multi30k", "multi30k-bin"
_CTRANSLATE2 = Path(__file__).with_name("ctranslate2_peer.py")
# lmkit and fairseq get the very same flags, which are those of examples/translation/transformer_tiny.yaml.
_TINY = (
    "--task translation --arch transformer --share-all-embeddings --encoder-layers 4 --decoder-layers 4 "
    "--encoder-embed-dim 128 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4 --decoder-attention-heads 4 "
    "--dropout 0.3 --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --optimizer adam "
    "--adam-betas (0.9,0.98) --lr 0.005 --lr-scheduler inverse_sqrt --warmup-updates 2000 --warmup-init-lr 1e-7 "
    "--max-tokens 4096 --num-workers 0"
)


def mt(folder: Path, rounds: int) -> Iterator[Result]:
    """Whole updates of Transformer-Tiny, in target tokens a second, and the peak memory."""
    arguments = [_prepare(folder), *f"{_TINY} --max-update {UPDATES} {QUIET}".split()]
    commands: dict[str, Command] = {
        "lmkit": [*LMKIT, "train", *arguments],
        "fairseq": [fairseq_bin() / "fairseq-train", *arguments],
    }
    runs = race(commands, folder, rounds)
    speeds = {name: [_tokens_a_second(run) for run in runs[name]] for name in commands}
    yield ratio("mt", SPEED_OVER + "fairseq", *speeds.values(), "tokens/s")
    yield matmul_share("mt", [_gflops(run) for run in runs["lmkit"]], runs["matmul"])
    yield ratio("mt", "memory over fairseq", *([run.peak_mb for run in runs[name]] for name in commands), "MB")


def mt_decode(folder: Path, rounds: int) -> Iterator[Result]:
    """Beam search on the 1,000 test sentences, with the model that $LMKIT_MT_MODEL names, or else one trained here."""
    data = _prepare(folder)
    model = os.environ.get("LMKIT_MT_MODEL")
    source = str(Path(model).resolve()) if model else _train(folder, data)
    for kind in ("lmkit", "fairseq"):
        measure([*LMKIT, "convert", source, f"mt-{kind}", "--to", kind, "--overwrite"], folder)
    source_lang, target_lang = _languages(folder / "mt-fairseq/model.pt", folder)
    flags = f"{data} --source-lang {source_lang} --target-lang {target_lang} --beam {BEAM} --remove-bpe --cpu".split()
    programs: dict[str, Command] = {
        "lmkit": [*LMKIT, "generate", *flags, "--path", "mt-lmkit/model.pt"],
        "fairseq": [fairseq_bin() / "fairseq-generate", *flags, "--path", "mt-fairseq/model.pt", "--num-workers", "0"],
    }
    settings = {name: [[*each, "--batch-size", str(size)] for size in BATCH_SIZES] for name, each in programs.items()}
    if _convert_for_ctranslate2(folder):
        program = [
            sys.executable,
            _CTRANSLATE2,
            "translate",
            "mt-ctranslate2",
            f"{_TEXT}/test.{source_lang}",
            str(BEAM),
        ]
        settings["CTranslate2"] = [
            [*program, str(size), str(workers)] for size in BATCH_SIZES for workers in sorted({1, os.cpu_count() or 1})
        ]
    runs = take_turns({name: _fastest(name, commands, folder) for name, commands in settings.items()}, folder, rounds)
    yield from _decoding_results(runs)


def _prepare(folder: Path) -> str:
    """Return the name of Multi30k's data folder, which is made as in examples/translation/ if it is not there yet."""
    if not (folder / _TEXT).exists():
        script = ROOT / "examples/translation/prepare_multi30k.py"
        measure([sys.executable, script, DATA / "translation/multi30k", _TEXT], folder)
    if not (folder / _BINARY).exists():
        files = " ".join(f"--{split}pref {_TEXT}/{split}" for split in ("train", "valid", "test"))
        flags = f"--source-lang en --target-lang de --joined-dictionary {files} --destdir {_BINARY}"
        measure([*LMKIT, "preprocess", *flags.split()], folder)
    return _BINARY


def _a_second(run: Measurement, amount_of: Callable[[dict[str, Any]], float]) -> float:
    """Return the sum of an amount over the updates after the warm-up, over their time. Batches differ in size."""
    # fairseq's summary of the epoch has train_num_updates, and is not matched.
    rows = [json.loads(row) for row in re.findall(r'\{.*"num_updates".*\}', run.output)]
    amounts = {int(row["num_updates"]): amount_of(row) for row in rows}
    timed = sum(amounts[update] for update in range(WARM_UP + 1, UPDATES + 1))
    return timed / (run.logged_at[UPDATES] - run.logged_at[WARM_UP])


def _tokens_a_second(run: Measurement) -> float:
    return _a_second(run, lambda row: float(row.get("ntokens") or row["wpb"]))  # wpb is fairseq's name


def _gflops(run: Measurement) -> float:
    return _a_second(run, gigaflop_of)


def _train(folder: Path, data: str) -> str:
    """Train a Transformer-Tiny just long enough to write sentences of the right length, and return its checkpoint."""
    sizes = "--encoder-layers 4 --decoder-layers 4 --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 "
    sizes += "--encoder-attention-heads 4 --decoder-attention-heads 4"
    flags = f"--task translation {sizes} --dropout 0 --max-tokens 1024 --max-update 600 --cpu --save-dir mt-run"
    measure([*LMKIT, "train", data, *flags.split()], folder)
    return "mt-run/checkpoint_last.pt"


def _languages(export: Path, folder: Path) -> list[str]:
    """Return an export's source and target language. Another process reads them, to keep this one's memory small."""
    program = "import sys, torch; task = torch.load(sys.argv[1])['cfg']['task']; "
    program += "print(task['source_lang'], task['target_lang'])"
    languages = measure([sys.executable, "-c", program, export], folder).output.split()[-2:]
    if sorted(languages) != ["de", "en"]:
        sys.exit(
            "$LMKIT_MT_MODEL must translate between de and en, with the dictionary of examples/translation/. "
            "A fairseq checkpoint needs its data folder, which tells the direction."
        )
    return languages


def _convert_for_ctranslate2(folder: Path) -> bool:
    """Convert the model if CTranslate2 is installed, and return whether it is."""
    spec = importlib.util.find_spec("ctranslate2")
    if spec is None or spec.origin is None:
        print("CTranslate2 is not installed, so it is left out.", file=sys.stderr)
        return False
    # Its converter needs fairseq. It is plain Python, so fairseq's Python can borrow it, without the other packages.
    link = folder / "borrowed/ctranslate2"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(Path(spec.origin).parent)
    python = ["env", f"PYTHONPATH={link.parent}", fairseq_bin() / "python"]
    measure([*python, _CTRANSLATE2, "convert", "mt-fairseq", "mt-ctranslate2"], folder)
    return True


def _fastest(name: str, commands: Sequence[Command], folder: Path) -> Command:
    """Run each of a toolkit's commands once, and return the one that decodes fastest."""
    # Some installations have no compiled bytecode, which slows their start. These runs write it for every toolkit.
    with_bytecode = ["env", "PYTHONDONTWRITEBYTECODE=", f"PYTHONPYCACHEPREFIX={folder / 'bytecode'}"]
    return fastest(name, [[*with_bytecode, *command] for command in commands], folder, _sentences_a_second)


def _sentences_a_second(run: Measurement) -> float:
    """Return the speed of decoding alone, as the toolkit itself reports it."""
    return float(re.findall(r"([\d,.]+) sentences/s", run.output)[-1].replace(",", ""))


def _hypotheses(run: Measurement) -> dict[str, str]:
    return dict(re.findall(r"^H-(\d+)\t[^\t]*\t(.*)", run.output, re.MULTILINE))


def _decoding_results(runs: Mapping[str, Sequence[Measurement]]) -> Iterator[Result]:
    ours = _hypotheses(runs["lmkit"][0])
    alone = {name: [_sentences_a_second(run) for run in each] for name, each in runs.items()}
    whole = {name: [len(ours) / run.seconds for run in each] for name, each in runs.items()}
    for peer in (name for name in runs if name != "lmkit"):
        yield ratio("mt_decode", SPEED_OVER + peer, alone["lmkit"], alone[peer], "sentences/s")
        yield ratio("mt_decode, whole command", SPEED_OVER + peer, whole["lmkit"], whole[peer], "sentences/s")
        same = ours.items() & _hypotheses(runs[peer][0]).items()
        yield Result("mt_decode", f"percent of hypotheses that are {peer}'s", [100 * len(same) / len(ours)])
