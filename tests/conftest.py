import functools
import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side; those about threads ask for more

import pytest
import torch

from benchmarks.peers import megatron_folder
from lmkit.interop.fairseq_plugins.real.installation import installed
from support import FAIRSEQ, SHARED, TINY, make_data, prose, run
from support.real_fairseq import cache_with_fairseq, has_wheels


@functools.cache
def _hub_answers():
    try:
        import huggingface_hub

        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception:
        return False
    return True


def _has_fairseq():
    return (FAIRSEQ / "bin" / "fairseq-train").exists() and has_wheels()


def pytest_runtest_setup(item):
    needs = {
        "shared": ((SHARED / "data").is_dir, "the public corpora are absent (LMKIT_SHARED)"),
        "fairseq": (_has_fairseq, "fairseq is absent (python -m benchmarks.peers)"),
        "megatron": ((megatron_folder() / "megatron").is_dir, "megatron-core is absent (python -m benchmarks.peers)"),
        "hub": (_hub_answers, "the Hugging Face hub cannot be reached"),
        "gpu": (torch.cuda.is_available, "there is no CUDA device"),
    }
    for marker, (is_present, reason) in needs.items():
        if item.get_closest_marker(marker) and not is_present():
            if marker in ("fairseq", "megatron") and os.environ.get("LMKIT_REQUIRE_PEERS"):
                pytest.fail(f"{reason}, and LMKIT_REQUIRE_PEERS is set", pytrace=False)
            pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def _without_the_users_cache(tmp_path_factory):
    """Fixtures of a module or of the session must not find a fairseq that the developer has installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _with_cheap_garbage_collection():
    """Exempt the libraries that are imported by now. Otherwise each full collection walks millions of objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMKIT_CACHE", str(tmp_path / ".cache"))


@pytest.fixture
def real_fairseq(_in_own_folder, monkeypatch):
    """The processes that the test starts find fairseq installed. Returns the folder that holds `fairseq/`."""
    monkeypatch.setenv("LMKIT_CACHE", str(cache_with_fairseq()))
    return installed()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """8 batches of 4 x 16 an epoch."""
    return make_data(tmp_path_factory.mktemp("corpus") / "data", prose(52), prose(20, seed=1))


@pytest.fixture
def train(data):
    return lambda *flags, **how: run("train", data, "--task masked_lm", TINY, *flags, **how)


@pytest.fixture(scope="session")
def causal(trained):
    """The checkpoint of a causal model that has learnt the same data."""
    sizes = "--decoder-embed-dim 48 --tokens-per-sample 32 --batch-size 16 --max-update 200"
    run("train", trained / "data", "--task language_modeling --cpu --save-dir", trained / "causal", sizes)
    return trained / "causal/checkpoint_last.pt"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with SentencePiece data and a model that has learnt it."""
    folder = tmp_path_factory.mktemp("trained")
    make_data(folder / "data", prose(600), prose(40, seed=1), "--tokenizer sentencepiece --vocab-size 130")
    sizes = "--encoder-embed-dim 48 --tokens-per-sample 32 --sample-break-mode eos --batch-size 32 --mask-prob 0.25"
    result = run(
        "train", folder / "data", "--task masked_lm --max-update 400 --log-format json --cpu --save-dir", folder, sizes
    )
    (folder / "stdout.jsonl").write_text(result.out)
    return folder
