"""`Handle.score`, against sums that are made from one plain forward pass for each token or text."""

import pytest
import torch
import transformers

import lmkit
from lmkit.inference import scoring_batches
from lmkit.inference.scoring import Scorer
from support import random_model
from support.huggingface import WORDS, save_model, save_tokenizer, save_translator

TEXTS = ["the cat drinks milk", "the cat drinks", "the cat chews bones at night", "the", "a dog", "the cat drinks"]


@pytest.fixture(scope="module")
def paths(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    tasks = ("language_modeling", "masked_lm")
    return {task: random_model(data, f"--task {task}", folder / f"{task}.pt") for task in tasks}


@pytest.fixture
def causal_model(paths):
    return lmkit.load(paths["language_modeling"])


@pytest.fixture
def masked_model(paths):
    return lmkit.load(paths["masked_lm"])


def close(expected):
    return pytest.approx(expected, abs=2e-4)


def chain(handle, ids, first):
    log_probs = handle.log_probs(ids[:-1])
    return sum(log_probs[place - 1, ids[place]].item() for place in range(first, len(ids)))


def pseudo(handle, ids, places):
    rows = torch.as_tensor(ids).repeat(len(places), 1)
    rows[range(len(places)), places] = handle.dictionary.mask
    return sum(row[place, ids[place]].item() for row, place in zip(handle.log_probs(rows), places, strict=True))


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_a_causal_score_is_the_chain_rule_in_any_batches(causal_model, batch_size, monkeypatch):
    monkeypatch.setattr(scoring_batches, "_CPU_LOGITS", 3 * len(causal_model.dictionary))
    expected = [chain(causal_model, causal_model.encode(text), 1) for text in TEXTS]
    assert causal_model.score(TEXTS, batch_size=batch_size) == close(expected)


def test_contexts_line_breaks_and_empty_texts(causal_model):
    score, ids = causal_model.score, causal_model.encode("the cat drinks milk")
    for context, text in [("the cat", " drinks milk"), ("the cat ", "drinks milk"), ("the cat", "drinks")]:
        assert score(text, context) == close(chain(causal_model, ids[: 3 + len(text.split())], 3))
    assert score([" cat", " dog"], "the") == close(score([" cat", " dog"], ["the", "the"]))
    assert score("the cat\n") == close(causal_model.task.predict_line("the cat", causal_model)["log_probability"])
    assert score("the cat\nthe dog") == close(score("the cat\n") + score("the dog", "the cat\n"))
    assert (score(["", " "], "the cat"), score([])) == ([0, 0], [])


def test_a_shared_prefix_goes_through_the_layers_once(causal_model):
    rows = []
    causal_model.model.stack.blocks[0].up.register_forward_hook(lambda _, inputs, out: rows.append(len(out)))
    causal_model.score([" milk at night", " honey", " bones at night", " honey"], "the cat drinks")
    assert rows == [4 + 2 + 2]  # the start token and the context, then two choices without their last tokens


def test_a_long_text_is_scored_in_windows(causal_model):
    text = "the cat drinks milk at night " * 20
    ids = causal_model.encode(text)
    expected = chain(causal_model, ids[:97], 1) + chain(causal_model, ids[-97:], 97 - 24)
    assert causal_model.score(text) == pytest.approx(expected, rel=1e-5)
    assert causal_model.score("milk", text) == close(chain(causal_model, causal_model.encode(f"{text}milk")[-97:], 96))


def test_a_masked_score_is_the_pseudo_log_likelihood(masked_model):
    encoded = [masked_model.encode(text).tolist() for text in TEXTS]
    expected = [pseudo(masked_model, ids, range(1, len(ids) - 1)) for ids in encoded]
    assert masked_model.score(TEXTS) == close(expected) == masked_model.score(TEXTS, batch_size=3)
    assert masked_model.score(" drinks milk", "the cat") == close(pseudo(masked_model, encoded[0], [3, 4]))
    assert masked_model.score("the\ncat") == close(pseudo(masked_model, masked_model.encode("the\ncat"), [1, 3]))
    (short,) = Scorer(masked_model, max_length=5).score([("the cat chews bones", " at night")])
    assert short.log_probability == close(pseudo(masked_model, masked_model.encode("bones at night"), [2, 3]))


def test_a_plugins_forward_and_layers_are_followed(causal_model):
    class Sharper(type(causal_model.model)):
        def forward(self, src_tokens, src_lengths):
            return 2 * super().forward(src_tokens, src_lengths)[0], {}

    class RunningSum(torch.nn.Module):
        def forward(self, x, layout):
            return layout.pack(layout.unpack(x).cumsum(1))

    seen = [causal_model.score(TEXTS)]
    for part, name, value in [
        (causal_model.model.stack.blocks[0], "feed_forward", RunningSum()),
        (causal_model.model, "__class__", Sharper),
    ]:
        setattr(part, name, value)
        seen.append(causal_model.score(TEXTS))
        assert seen[-1] == close([chain(causal_model, causal_model.encode(text), 1) for text in TEXTS])
        assert seen[-1] != close(seen[-2])


@pytest.mark.parametrize(("model_type", "options"), [("gpt2", {}), ("mistral", {"sliding_window": 3})])
def test_shared_prefixes_give_transformers_scores(model_type, options):
    theirs = save_model("model", model_type, "CausalLM", **options | {"num_key_value_heads": 1} if options else {})
    save_tokenizer("model", single="<s> $A")
    rows = [[0, 5, 6, 7, 8, 9, 5], [0, 5, 6, 7, 8, 6, 7, 8], [0, 5, 7]]
    expected = [-theirs(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in (torch.tensor([r]) for r in rows)]
    assert lmkit.load("model").score([" ".join(WORDS[index] for index in row[1:]) for row in rows]) == close(expected)


def test_an_encoder_decoder_scores_a_target_given_its_source():
    theirs = save_translator("model", "bart")
    save_tokenizer("model")
    tokenizer, handle = transformers.AutoTokenizer.from_pretrained("model"), lmkit.load("model")
    sources, targets = [" ".join(WORDS[5:9]), WORDS[6]], [WORDS[7], " ".join(WORDS[5:8])]
    batches = [tokenizer(s, text_target=t, return_tensors="pt") for s, t in zip(sources, targets, strict=True)]
    expected = [-theirs(each.input_ids, labels=each.labels).loss.item() * each.labels.numel() for each in batches]
    assert handle.score(targets, sources) == close(expected)
    with pytest.raises(lmkit.UserError, match="contexts=sources"):
        handle.score(targets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((["a", None],), "item 1 is"), ((["a"], ["b", "c"]), "1 texts and 2 contexts"), (("a", None, 0), "batch_size")],
)
def test_mistakes(causal_model, arguments, message):
    with pytest.raises(lmkit.UserError, match=message):
        causal_model.score(*arguments)
