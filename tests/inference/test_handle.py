import pickle
from pathlib import Path

import pytest
import torch

import lmkit


@pytest.fixture(scope="module")
def model(trained):
    return lmkit.load(trained / "checkpoint_last.pt")


def test_fill_mask_has_learnt_from_context(model):
    text, probability, token = model.fill_mask("the bee makes <mask> at night .", topk=3)[0]
    assert (text, token) == ("the bee makes honey at night .", "honey")
    assert probability > 0.5
    first, second = model.fill_mask("the <mask> drinks milk at <mask> .", topk=1)
    assert (first[0].text, second[0].token) == ("the cat drinks milk at <mask> .", "night")


def test_encode_and_decode(model):
    ids = model.encode("the cat\nthe dog")
    assert (ids[0], ids[-1], (ids == 2).sum()) == (0, 2, 2)
    assert model.decode(ids) == model.decode(ids.tolist()) == "the cat\nthe dog"


def test_log_probs_and_features(model):
    ids = model.encode("the cow eats grass .")
    assert model.log_probs(ids.tolist()).shape == (len(ids), len(model.dictionary))
    torch.testing.assert_close(model.log_probs(ids).exp().sum(1), torch.ones(len(ids)))
    torch.testing.assert_close(model.extract_features(ids.repeat(2, 1))[1], model.extract_features(ids))
    assert [state.shape for state in model.extract_features(ids, return_all_hiddens=True)] == [(len(ids), 48)] * 3


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [("fill_mask", "no mask", "<mask>"), ("log_probs", [0, 9999], "from 0 to"), ("log_probs", [], "no ids"),
     ("log_probs", [5] * 33, "at most 32"), ("decode", [0.5], "whole numbers")],
)  # fmt: skip
def test_mistakes(model, method, argument, message):
    with pytest.raises(lmkit.UserError, match=message):
        getattr(model, method)(argument)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("save", [torch.save, lambda content, path: Path(path).write_bytes(pickle.dumps(content))])
def test_loading_runs_no_code(save):
    save({"model": Touch(), "lmkit_version": "1"}, "other.pt")
    with pytest.raises(lmkit.UserError, match="other.pt"):
        lmkit.load("other.pt")
    assert not Path("touched").exists()


def test_fill_mask_takes_a_list_of_texts(model):
    texts = ["the bee makes <mask> .", "the <mask> drinks <mask> ."]
    assert model.fill_mask(texts, topk=2) == [model.fill_mask(text, topk=2) for text in texts]
    assert model.fill_mask(texts[:1]) == [model.fill_mask(texts[0])]


@pytest.mark.parametrize("method", ["encode", "log_probs", "extract_features", "decode", "fill_mask"])
@pytest.mark.parametrize("argument", [None, ["a text", 3], [[4], [4, 5]]])
def test_arguments_of_another_type_are_a_users_mistake(model, method, argument):
    with pytest.raises(lmkit.UserError):
        getattr(model, method)(argument)


@pytest.mark.parametrize("device", ["cuda:99", "cdua", "gpu", "cuda:x", "xla", "hpu", "", 1.5])
def test_a_device_that_cannot_be_used_is_named(trained, device):
    with pytest.raises(lmkit.UserError, match=f"The device '{device}' cannot be used"):
        lmkit.load(trained / "checkpoint_last.pt", device=device)
