"""SIGKILL at random file operations, again and again. LMKIT_KILLS=100 is the full test."""

import itertools
import json
import multiprocessing.connection
import os
import random
import time
from pathlib import Path

import pytest
import torch

import lmkit
from support import TINY, prose, run, words
from support.killing import fork, operations

KILLS = int(os.environ.get("LMKIT_KILLS", 4))


def launch(command, ranks=1, victim=None, kill_at=None, writes=0, meetings=itertools.count()):  # noqa: B008
    """Run a command to its end, and return each rank's exit code. When `victim` dies, the others are killed."""
    job = {"WORLD_SIZE": str(ranks), "LMKIT_MEETING_FILE": f"{Path.cwd()}/meeting{next(meetings)}"}
    job["GLOO_SOCKET_IFNAME"] = "lo"
    processes = []
    for rank in range(ranks):
        processes.append(fork(words(command), kill_at if rank == victim else None, writes, **job, RANK=str(rank)))
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode:
                for process in running.values():
                    process.kill()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(("ranks", "backend"), [(1, "pytorch_ddp"), (2, "fully_sharded")])
def test_a_training_that_is_killed_again_and_again_ends_bit_for_bit_the_same(data, ranks, backend):
    rng, updates = random.Random(0), 20 * KILLS // ranks
    train = (
        f"train {data} --task masked_lm {TINY} --dropout 0.1 --attention-dropout 0.1 --update-freq 2 --log-interval 1"
    )
    train += f" --max-update {updates} --save-interval-updates 3 --keep-interval-updates 1 --ddp-backend {backend}"
    start = time.monotonic()
    assert launch(f"{train} --save-dir whole", ranks) == [0] * ranks, Path("launches.log").read_text()
    seconds = lmkit.Checkpoint.read(Path("whole/checkpoint_last.pt")).training["progress"]["seconds"]
    assert seconds < time.monotonic() - start  # however unevenly the ranks have waited for one another
    # A launch gets less than its share of the whole run's operations, so the last kill still comes before the end.
    shares = [operations(rank) // (KILLS + 1) for rank in range(ranks)]
    for kill in range(KILLS):
        victim = ranks - 1 if kill % 4 == 3 else 0
        at_the_start = kill % 4 == 0  # when files are read and mended
        kill_at = rng.randint(2, 6) if at_the_start else rng.randint(shares[victim] // 2 + 1, shares[victim])
        codes = launch(f"{train} --save-dir killed", ranks, victim, kill_at, writes=rng.randint(0, 9))
        assert codes[victim] == -9, Path("launches.log").read_text()
    assert launch(f"{train} --save-dir killed", ranks) == [0] * ranks, Path("launches.log").read_text()

    whole, killed = (lmkit.Checkpoint.read(Path(name, "checkpoint_last.pt")) for name in ("whole", "killed"))
    torch.testing.assert_close(killed.model, whole.model, atol=0, rtol=0)
    logs = [Path(name, "metrics.jsonl").read_text().splitlines() for name in ("whole", "killed")]
    first, second = ([json.loads(line) | {"wps": 0, "gflops": 0} for line in lines] for lines in logs)
    assert first == second
    assert "Resuming from" in Path("launches.log").read_text()


def test_preprocessing_that_is_killed_again_and_again_never_leaves_partial_data():
    rng, outcomes = random.Random(0), set()
    Path("old.txt").write_text(prose(50))
    Path("new.txt").write_text(prose(2000, seed=1) + "another word\n")
    command = "preprocess --trainpref {0}.txt --validpref {0}.txt --overwrite --destdir {1}"

    def content(folder):
        return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}

    run(command.format("old", "old"))
    run(command.format("new", "new"))
    run(command.format("old", "data"))
    assert launch(command.format("new", "data")) == [0]
    total = operations(0)
    stride = max(total // (8 * KILLS), 1)
    for kill_at in range(rng.randint(1, stride), total + 1, stride):
        run(command.format("old", "data"))
        assert launch(command.format("new", "data"), victim=0, kill_at=kill_at, writes=rng.randint(0, 2)) == [-9]
        try:
            lmkit.DataFolder("data")
        except lmkit.UserError:
            outcomes.add("refused")
        else:
            assert content("data") in (content("old"), content("new"))
            outcomes.add("old" if content("data") == content("old") else "new")
        run(command.format("new", "data"))
        assert content("data") == content("new")
    assert {"old", "refused"} <= outcomes  # kills came before the folder was replaced, and while it was
