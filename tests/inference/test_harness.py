"""The adapter for lm-evaluation-harness, against the harness's own back end for transformers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import lmkit
from support import random_model, refusal, run
from support.huggingface import WORDS, save_model, save_tokenizer
from support.tables import write_lines

lm_eval = pytest.importorskip("lm_eval")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def words(count, start=0):
    return " ".join(WORDS[5 + (start + 3 * number) % (len(WORDS) - 5)] for number in range(count))


def test_all_three_requests_get_the_answers_of_the_harnesss_own_back_end():
    from lm_eval.models.huggingface import HFLM

    save_model("model", "gpt2", "CausalLM")
    save_tokenizer("model", single="$A", unk_token=None, chat_template=TEMPLATE)
    ours, theirs = lmkit.harness_model("model"), HFLM("model", device="cpu", batch_size=1)

    prompts = [words(3), words(7, 1), words(50)]
    free = requests(*[(prompt, {"until": [], "max_gen_toks": 6}) for prompt in prompts])
    texts = theirs.generate_until(free)
    stopped = requests(
        *[(p, {"until": [t.split()[-1]], "max_gen_toks": 6}) for p, t in zip(prompts, texts, strict=True)]
    )
    for each in (free, stopped):  # this tokenizer drops the space before the first word when it decodes that alone
        assert [text.split() for text in ours.generate_until(each)] == [
            text.split() for text in theirs.generate_until(each)
        ]

    pairs = [(prompts[0], f" {texts[0]}"), (f"{words(4)} ", words(2)), ("", words(5)), (words(60), f" {words(3)}")]
    found, expected = ours.loglikelihood(requests(*pairs)), theirs.loglikelihood(requests(*pairs))
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected] == [True] + [False] * 3

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert ours.apply_chat_template(chat[:1]) == theirs.apply_chat_template(chat[:1])
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)

    documents = requests((words(5),), (words(40),), (words(95),))
    assert ours.loglikelihood_rolling(documents) == pytest.approx(theirs.loglikelihood_rolling(documents), rel=1e-5)


def test_a_line_based_model_generates_past_the_end_of_a_line(causal):
    model = lmkit.harness_model(lmkit.load(causal))
    line, lines = model.generate_until(
        requests(*[("the cat", {"until": [end], "max_gen_toks": 24}) for end in ("\n", "\n\n")])
    )
    assert line.startswith(" drinks milk")
    assert lines.startswith(f"{line}\nthe ")


def test_the_command_reports_what_zero_shot_does(data, monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it would report each load to a server
    # Indexing the harness's own thousands of tasks takes many seconds.
    original = TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda self, **how: original(self, **how, include_defaults=False))
    model = random_model(data, "--task language_modeling")
    choices = ["milk", "honey at night", "bones", "mice near the café"]
    rows = [
        {"goal": f"the {a}", "choices": choices, "label": n % 4}
        for n, a in enumerate(["cat", "dog", "bee", "cow"] * 2 + ["owl"])
    ]
    write_lines("dev.jsonl", rows)
    task = {
        "task": "food", "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "dev.jsonl"}, "cache_dir": "cache"},
        "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "goal", "doc_to_choice": "choices",
        "doc_to_target": "label",
    }  # fmt: skip
    Path("tasks").mkdir()
    Path("tasks/food.yaml").write_text(json.dumps(task))
    assert "acc_norm" in run("harness --cpu --include_path tasks --tasks food --output_path out --path", model).out
    theirs = json.loads(next(Path("out").rglob("results*.json")).read_text())["results"]["food"]
    run("preprocess --task sentence_ranking --validpref dev.jsonl --destdir choices --tokenizer", model)
    ours = lmkit.validate("choices", task="sentence_ranking", zero_shot=True, path=model, cpu=True)
    assert [ours["accuracy"], ours["accuracy_norm"]] == pytest.approx(
        [100 * theirs["acc,none"], 100 * theirs["acc_norm,none"]]
    )
    assert "drink" in refusal("harness --tasks drink --path", model)
    assert "max_length is 0" in refusal("harness --include_path tasks --tasks food --max-length 0 --path", model)
