"""No command removes or changes a file that is not its own."""

import collections
import json
import os
import random
import shutil
import stat
import threading
from pathlib import Path

import pytest
import torch

from lmkit.data.storage import index_cache
from support import ROOT, TINY, make_data, prose, refusal, run

# Names that lmkit writes, has written, or nearly does.
LOOKALIKES = """
    manifest.json dict.txt dict.de.txt train.bin train.idx valid.idx train1.bin test.bin test.idx train.de-en.de.bin
    train.de-en.de.idx train.label.bin labels.json sentencepiece.model .cache/pip/wheel .lmkit-cache/notes .staging/a
    .committing/train.bin .stale .lock run.json metrics.jsonl metrics.superseded.jsonl results_valid.json wandb_id.txt
    checkpoint_last.pt checkpoint_last.pt.bak checkpoint_best.pt checkpoint_best.kept1.pt checkpoint1.pt checkpoint2.pt
    checkpoint01.pt checkpoint0.pt checkpoint_1_2.pt checkpoint_1_3.pt checkpoint.best_loss_99.0000_2.pt
    checkpoint.best_loss_0.0001_2.pt .checkpoint_last.pt.partial .checkpoint_notes.partial .out.jsonl.partial
    shards/part-00/train.bin shards/2-0123abcd/__0_0.distcp shards/2-0123abcd/.metadata model.pt config.json
    model.safetensors .converting-x/model.pt out.jsonl.bak curves.png.partial pyproject.toml
""".split()  # noqa: SIM905
SAVING = "--save-interval-updates 2 --keep-interval-updates 1 --keep-last-epochs 1 --keep-best-checkpoints 1"
SAMPLE = ROOT / "tests/release/formats/data-1-checkpoint-1"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_command_leaves_lookalikes_alone_or_is_refused(data, trained):
    Path("a.txt").write_text(prose(9))
    Path("b.txt").write_text("other words\n")
    Path("a.tsv").write_text("text\tlabel\nup\t1\ndown\t0\n")
    train = f"train {data} --task masked_lm {TINY} --batch-size 16 {SAVING} --save-dir"
    run(train, "other --max-update 2 --seed 5")
    model = trained / "checkpoint_last.pt"
    commands = {  # each with one that may have filled the folder before
        "preprocess --trainpref a.txt --destdir out": "preprocess --trainpref a.txt --testpref a.txt --destdir out",
        "preprocess --trainpref b.txt --destdir out --overwrite": "preprocess --trainpref a.txt --destdir out",
        "preprocess --task sentence_prediction --trainpref a.tsv --destdir out --overwrite": None,
        f"preprocess --join {data} --destdir out --overwrite": None,
        f"{train} out --max-update 6": f"{train} out --max-update 1",
        f"hydra-train task=masked_lm data={data} max_update=1 batch_size=4 encoder_embed_dim=16 save_dir=out": None,
        f"predict a.txt --path {model} --output out/out.jsonl": None,
        f"convert {model} out --to lmkit": None,
        f"plot {trained} --metrics loss --output out/curves.png": None,
        "plugin new out": None,
    }
    kinds = [b"mine\n", b"", b'{"split": "mine"}\n', Path("other/checkpoint_last.pt").read_bytes()]
    rng, outcomes = random.Random(0), collections.defaultdict(set)
    for command, earlier in commands.items():
        for turn in range(3 if earlier is None else 14):
            shutil.rmtree("out", ignore_errors=True)
            if earlier and turn % 4:
                run(earlier)
            foreign = {Path("out", name): rng.choice(kinds) for name in rng.sample(LOOKALIKES, rng.choice([3, 8]))}
            foreign = {path: content for path, content in foreign.items() if not path.exists()}
            if not Path("out/checkpoint_last.pt").exists():  # a run would resume from a checkpoint of these names
                foreign |= {
                    path: kinds[0] for path in foreign if path.name in ("checkpoint_last.pt", "checkpoint_best.pt")
                }
            for path, content in foreign.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            outcomes[command].add(run(command, status=None).status)
            assert foreign.items() <= contents("out").items(), command
    assert set().union(*outcomes.values()) == {0, 2}
    assert [command for command, statuses in outcomes.items() if 0 not in statuses] == ["plugin new out"]


@pytest.mark.parametrize("name", ["manifest.json", "train.bin", "dict.txt", ".committing/a", ".staging/a"])
def test_a_clash_of_names_is_refused_even_with_overwrite(name):
    Path("a.txt").write_text(prose(3))
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("{}")
    assert f"out/{Path(name).parts[0]} is in the way" in refusal(
        "preprocess --trainpref a.txt --destdir out --overwrite"
    )


def test_data_beside_other_programs_files_trains(train):
    for name in ("out/train.de-en.de.bin", "out/train.de-en.de.idx", "out/.cache/x"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    make_data("out", prose(9))
    run("train out --task masked_lm --max-update 1", TINY)
    assert "train.de-en.de" in run("inspect out").out


def test_a_users_dictionary_in_the_folder_serves_and_stays_theirs():
    Path("out").mkdir()
    Path("out/dict.txt").write_bytes(b"the 3\r\ncat 2\r\n")
    for _ in range(2):
        make_data("out", "the cat\n", flags="--srcdict out/dict.txt")
    assert "move its dict.txt" in refusal("preprocess --trainpref out.train.txt --destdir out --overwrite")
    assert Path("out/dict.txt").read_bytes() == b"the 3\r\ncat 2\r\n"


def test_an_empty_path_is_an_error(data, trained):
    model = trained / "checkpoint_last.pt"
    for command in (
        "preprocess --trainpref a.txt --destdir",
        f"train {data} --task masked_lm --save-dir",
        f"predict a.txt --path {model} --output",
        f"convert --to lmkit {model}",
    ):
        assert "is empty" in refusal(command, "''")
    assert list(Path().iterdir()) == []


def test_data_under_shards_in_the_save_folder_stays():
    Path("shards").mkdir()
    make_data("shards/part-00", prose(9))
    make_data("shards/part-01", prose(9, seed=1), flags="--tokenizer shards/part-00")
    before = contents("shards")
    run("train shards/part-00:shards/part-01 --task masked_lm --max-epoch 3 --save-dir .", TINY)
    assert contents("shards") == before


def test_copies_of_checkpoints_under_lmkits_names_stay(train):
    train("--max-update 3 --keep-last-epochs 1")
    for name in ("checkpoint1.pt", "checkpoint_1_3.pt"):
        shutil.copy("checkpoints/checkpoint_last.pt", f"checkpoints/{name}")
    said = train("--max-epoch 3 --keep-last-epochs 1 --save-interval-updates 8 --keep-interval-updates 1").err
    assert "checkpoint1.pt is not written" in said
    names = {path.name for path in Path("checkpoints").glob("checkpoint*[0-9].pt")}
    assert names == {"checkpoint1.pt", "checkpoint_1_3.pt", "checkpoint3.pt", "checkpoint_3_24.pt"}


@pytest.mark.parametrize("has_record", [True, False])
def test_a_save_folder_without_a_list_of_files_is_still_cleaned_up(train, has_record):
    train("--max-epoch 2", SAVING)
    record = Path("checkpoints/run.json")
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "files"}))
    if not has_record:
        record.unlink()
    Path("checkpoints/.checkpoint2.pt.partial").write_bytes(Path("checkpoints/checkpoint2.pt").read_bytes()[:5000])
    train("--max-epoch 3", SAVING)
    names = [path.name for path in Path("checkpoints").glob("*checkpoint*[0-9].pt*") if "best" not in path.name]
    assert sorted(names) == ["checkpoint3.pt", "checkpoint_3_24.pt"]


def test_the_releases_data_folders_are_replaced_and_cleaned_up():
    shutil.copytree(SAMPLE / "data/labelled", "out")
    Path("out/.staging/.scratch").mkdir(parents=True)
    Path("out/.staging/train.bin").write_text("half")
    Path("a.txt").write_text(prose(3))
    run("preprocess --trainpref a.txt --destdir out --overwrite")
    assert {path.name for path in Path("out").iterdir()} == {
        ".lock",
        "dict.txt",
        "manifest.json",
        "train.bin",
        "train.idx",
    }


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), RuntimeError("PytorchStreamReader failed")])
def test_shards_stay_while_a_checkpoint_cannot_be_read_and_go_once_unused(monkeypatch, error):
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    case = json.loads(Path("expected.json").read_text())["sharded"]
    command = f"train {case['data']} {case['flags']} --save-dir sharded --save-interval-updates 1 --max-update"
    shutil.copy("sharded/checkpoint_last.pt", "sharded/mine.pt")
    load = torch.load

    def failing(path, **how):
        if str(path).endswith("mine.pt"):
            raise error
        return load(path, **how)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", failing)
        assert "stay for the time being" in run(command, "5").err
    run(command, "6")
    run("convert sharded/mine.pt whole.pt --to lmkit")
    Path("sharded/mine.pt").unlink()
    run(command, "7")
    assert list(Path("sharded/shards").iterdir()) == []


def test_no_output_replaces_an_input_or_a_model(trained, data):
    shutil.copytree(trained, "run")
    Path("in1.txt").write_text("the <mask> .\n")
    Path("link").symlink_to("in1.txt")
    Path("a.yaml").write_text("seed: 2\n")
    before = contents(".")
    for command in (
        "predict in1.txt --path run --output run/checkpoint_best.pt",
        "predict 'in*.txt' --path run --output in1.txt",
        "predict in1.txt --path run --output link",
        "predict in1.txt --path run --config a.yaml --output a.yaml",
        "convert run/checkpoint_last.pt run/checkpoint_last.pt --to lmkit --overwrite",
        "validate run/data --path run --log-file run/data/valid.bin",
    ):
        assert "would overwrite the input or the model" in refusal(command), command
    assert "directory" in refusal("predict in1.txt --path run --output .")
    assert contents(".") == before


def test_a_pipe_or_a_link_is_written_into(trained):
    Path("a.txt").write_text("the <mask> .\n")
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    run("predict a.txt --output pipe --path", trained)
    reader.join()
    assert (json.loads(received[0])["line"], stat.S_ISFIFO(Path("pipe").stat().st_mode)) == (1, True)
    Path("link").symlink_to("real.jsonl")
    run("predict a.txt --output link --path", trained)
    assert (Path("link").is_symlink(), Path("real.jsonl").read_text()) == (True, received[0])


def test_the_index_cache_prunes_only_its_own_files(monkeypatch):
    class Source(list):
        identity = "same"

    monkeypatch.setattr(index_cache, "LARGE", 0)
    monkeypatch.setattr(index_cache, "_KEPT", 1)
    Path(".cache").mkdir()
    for suffix in ("lock", "npy"):
        Path(f".cache/{'ab' * 16}.{suffix}").write_text("")
    before = contents(".cache")
    for number in range(3):
        index_cache.shared_index([Source()], number, lambda: torch.zeros(2).numpy())
    assert before.items() <= contents(".cache").items()
    assert len(contents(".cache")) == 4


def test_a_first_launch_goes_round_files_with_numbered_names(train):
    Path("checkpoints").mkdir()
    Path("checkpoints/checkpoint1.pt").write_text("mine")
    torch.save({"weights": 1}, "checkpoints/checkpoint_9_99.pt")
    before = contents("checkpoints")
    assert "checkpoint1.pt is not written" in train("--max-epoch 1").err
    assert before.items() <= contents("checkpoints").items()
