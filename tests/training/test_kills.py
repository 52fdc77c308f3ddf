"""SIGKILL at random moments, again and again. LMKIT_KILLS=100 is the full test."""

import contextlib
import itertools
import json
import os
import random
import time
from pathlib import Path

import pytest
import torch

import lmkit
from support import TINY, prose, run, words
from support.forked import fork

KILLS = int(os.environ.get("LMKIT_KILLS", 8))


def launch(command, ranks, meetings=itertools.count()):  # noqa: B008
    job = {"WORLD_SIZE": str(ranks), "LMKIT_MEETING_FILE": f"{Path.cwd()}/meeting{next(meetings)}"}
    return [fork(words(command), **job, RANK=str(rank), GLOO_SOCKET_IFNAME="lo") for rank in range(ranks)]


def finish(processes):
    for process in processes:
        process.join(30 if len(processes) > 1 and processes[0].exitcode else 600)
    return [process.exitcode for process in processes]


def wait_for(condition, processes):
    while not condition() and all(process.is_alive() for process in processes):
        time.sleep(0.0005)


def is_saving():
    return any(Path("killed").glob(".checkpoint*.partial"))


def written_at():
    with contextlib.suppress(FileNotFoundError):
        return Path("killed/run.json").stat().st_mtime_ns


@pytest.mark.parametrize(("ranks", "backend"), [(1, "pytorch_ddp"), (2, "fully_sharded")])
def test_a_training_that_is_killed_again_and_again_ends_bit_for_bit_the_same(data, ranks, backend):
    rng, updates = random.Random(0), 20 * KILLS // ranks
    train = (
        f"train {data} --task masked_lm {TINY} --dropout 0.1 --attention-dropout 0.1 --update-freq 2 --log-interval 1"
    )
    train += f" --max-update {updates} --save-interval-updates 3 --keep-interval-updates 1 --ddp-backend {backend}"
    start = time.monotonic()
    assert finish(launch(f"{train} --save-dir whole", ranks)) == [0] * ranks, Path("launches.log").read_text()
    seconds = lmkit.Checkpoint.read(Path("whole/checkpoint_last.pt")).training["progress"]["seconds"]
    assert seconds < time.monotonic() - start  # however unevenly the ranks have waited for one another
    start_up, during_saves = min(time.monotonic() - start - seconds, 0.5), 0
    for kill in range(KILLS):
        before, processes = written_at(), launch(f"{train} --save-dir killed", ranks)
        if kill % 4:  # the others hit the start, when files are read and mended
            wait_for(lambda: written_at() != before, processes)  # noqa: B023
        time.sleep(rng.uniform(0, 0.6 * seconds / KILLS if kill % 4 else start_up))
        if kill % 4 == 1:
            wait_for(is_saving, processes)
        for process in processes:
            process.kill()
        assert -9 in finish(processes), Path("launches.log").read_text()
        during_saves += is_saving()
    assert finish(launch(f"{train} --save-dir killed", ranks)) == [0] * ranks, Path("launches.log").read_text()
    print(f"{KILLS} kills, {during_saves} with a checkpoint half written")

    whole, killed = (lmkit.Checkpoint.read(Path(name, "checkpoint_last.pt")) for name in ("whole", "killed"))
    torch.testing.assert_close(killed.model, whole.model, atol=0, rtol=0)
    logs = [Path(name, "metrics.jsonl").read_text().splitlines() for name in ("whole", "killed")]
    first, second = ([json.loads(line) | {"wps": 0, "gflops": 0} for line in lines] for lines in logs)
    assert first == second
    assert "Resuming from" in Path("launches.log").read_text()


def test_preprocessing_that_is_killed_again_and_again_never_leaves_partial_data():
    rng, hits = random.Random(0), 0
    Path("old.txt").write_text(prose(50))
    Path("new.txt").write_text(prose(2000, seed=1) * 30 + "another word\n")
    command = "preprocess --trainpref {0}.txt --validpref {0}.txt --overwrite --destdir {1}"

    def content(folder):
        return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}

    run(command.format("old", "old"))
    finish(launch(command.format("new", "new"), 1))
    start = time.monotonic()
    finish(launch(command.format("new", "new"), 1))
    seconds = time.monotonic() - start
    while hits < KILLS:
        run(command.format("old", "data"))
        (process,) = launch(command.format("new", "data"), 1)
        if hits % 3:
            time.sleep(rng.uniform(0, seconds))
        else:
            wait_for(lambda: any(map(Path.exists, map(Path, ("data/.committing", "data/.staging/.stale")))), [process])
        process.kill()
        hits += finish([process]) == [-9]
        with contextlib.suppress(lmkit.UserError):  # "not a finished data folder"
            lmkit.DataFolder("data")
            assert content("data") in (content("old"), content("new"))
        assert finish(launch(command.format("new", "data"), 1)) == [0]
        assert content("data") == content("new")
