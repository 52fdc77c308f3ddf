"""The speech plugin: on made-up cues, and on real recordings under $LMKIT_SHARED/data."""

import itertools
import json
from pathlib import Path

import numpy as np

import lmkit
from benchmarks.cues import write_cues
from benchmarks.measure import LMKIT, Measurement, measure
from benchmarks.peers import ROOT
from benchmarks.quality import DATA

PLUGIN, ENCODER = ROOT / "examples/speech_span_qa", "hf:facebook/wav2vec2-base-960h"
_TASK = "--task speech_span_qa"


def with_plugin(folder: Path, words: str, *paths: str | Path) -> Measurement:
    """Run an lmkit command with the speech plugin."""
    return measure([*LMKIT, *words.split(), *paths, "--user-dir", PLUGIN], folder)


def _results(folder: Path, data: str, model: str) -> list[tuple[dict, list[list[float]]]]:
    """Each prediction with its gold answers."""
    with_plugin(folder, f"predict {data} --gen-subset valid --path {model} --output {data}.jsonl")
    golds = lmkit.DataFolder(folder / data).open("valid.answers")
    lines = (folder / f"{data}.jsonl").read_text().splitlines()
    return [(json.loads(line), json.loads(golds.text(number))["answers"]) for number, line in enumerate(lines)]


def cues(folder: Path, rounds: int) -> None:
    """The default model, trained with no flag but the number of updates."""
    rng, scores = np.random.default_rng(0), lmkit.import_user_dir(PLUGIN).timing.interval_scores
    write_cues(folder / "cues", "train", [*rng.integers(64, 200, 3000), *rng.integers(4500, 6000, 30)], seed=1)
    held_out = {"cues": rng.integers(64, 200, 100), "long": rng.integers(4500, 9000, 25)}
    for name, lengths in held_out.items():
        write_cues(folder / name, "dev", lengths, seed=2)
        write_cues(folder / f"{name}-shuffled", "dev", lengths, seed=2, shuffled=True)
    for name in ("cues", "cues-shuffled", "long", "long-shuffled"):
        with_plugin(folder, f"preprocess {_TASK} --dual-dir {name} --destdir {name}-bin")
    run = with_plugin(folder, f"train cues-bin {_TASK} --max-update 1500 --save-dir cued")
    print(f"\nTrained in {run.seconds:.0f} s.\n\n| Held out | Questions | Frame-F1 |\n|---|---|---|")
    for name in ("cues", "cues-shuffled", "long", "long-shuffled"):
        found = _results(folder, f"{name}-bin", "cued/checkpoint_last.pt")
        f1 = np.array([scores((row["start"], row["end"]), golds)[0] for row, golds in found])
        print(f"| {name} | {len(f1)} | {f1.mean():.1f} |")
        spans = lmkit.DataFolder(folder / f"{name}-bin").open("valid.span")
        if (late := spans.read(0, spans.total)[1::3] > 4096).any():
            print(f"| {name}, beyond unit 4,096 | {late.sum()} | {f1[late].mean():.1f} |")


def round_trip(folder: Path, rounds: int) -> None:
    """Every span of three or more of LJSpeech's aligned words, from seconds to units and back."""
    timing, source = lmkit.import_user_dir(PLUGIN).timing, DATA / "speech/ljspeech"
    clips = [clip for _, clip in lmkit.read_json(lmkit.TextFile(source / "manifest.jsonl"))]
    rows = [dict.fromkeys(("question", "passage"), str(source / c["audio"])) | {"start": 0, "end": 1} for c in clips]
    (folder / "lj.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with_plugin(folder, f"preprocess {_TASK} --trainpref lj.jsonl --encoder {ENCODER} --destdir lj")
    frames, found = lmkit.DataFolder(folder / "lj").open("train.frames"), []
    for number, clip in enumerate(clips):
        for first, last in itertools.combinations(range(len(clip["words"])), 2):
            gold = (clip["words"][first]["start"], clip["words"][last]["end"])
            back = timing.interval_of(frames[number], *timing.unit_span(frames[number], gold))
            found.append((last - first + 1, timing.interval_scores(back, [gold])[0]))
    words, f1 = np.array(found).T
    print(
        f"{(words >= 3).sum():,} spans: Frame-F1 {f1[words >= 3].mean():.1f}; three words {f1[words == 3].mean():.1f}"
    )
