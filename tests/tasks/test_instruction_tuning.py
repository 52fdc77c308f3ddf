"""The task `instruction_tuning`: its files, its samples, and talking to the result."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.data.storage.folder import DataFolder
from lmkit.tasks.common.supervised import SupervisedConfig
from lmkit.tasks.instruction_tuning.task import InstructionTuningTask
from support import make_data, prose, refusal, run
from support.chats import TEMPLATES, chat_tokenizer, turns
from support.huggingface import save_model, transformers
from support.tables import write_lines

PREPROCESS = "preprocess --task instruction_tuning"
SMALL = "--decoder-layers 1 --decoder-embed-dim 32 --tokens-per-sample 96 --cpu"
LEARN = "--task instruction_tuning --max-update 70 --lr 1e-2 --disable-validation --save-interval 1000 --cpu"


def preprocess(conversations, flags=""):
    write_lines("chats.jsonl", [{"messages": messages} for messages in conversations])
    return run(PREPROCESS, "--trainpref chats.jsonl --validpref chats.jsonl --destdir data --overwrite", flags)


def stored_text(file, flags=""):
    run(PREPROCESS, "--tokenizer char --destdir data --overwrite --trainpref", file, flags)
    folder = DataFolder("data")
    ids = folder.open("train")
    return [folder.tokenizer().decode(ids[index].tolist()).replace("</s>", "|") for index in range(len(ids))]


def write_csv(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_all_layouts_give_the_same_conversation():
    expected = ["|System: Be brief.|User: Add.||1, 2|Assistant: 3|"]
    messages, system = turns("Add.\n\n1, 2", "3", system="Be brief."), {"system": "Be brief."}
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    records = [
        {"messages": messages, "prompt": "not used"},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]},
        {"conversations": [{"from": speakers[each["role"]], "value": each["content"]} for each in messages]},
        {"prompt": messages[:2], "completion": messages[2:]},
        system | {"messages": messages[1:]},
        system | {"prompt": "Add.\n\n1, 2", "completion": 3},
        system | {"instruction": "Add.", "input": "1, 2", "output": "3"},
        system | {"instruction": "Add.", "context": "1, 2", "response": "3", "category": "sums"},
        system | {"input": "Add.\n\n1, 2", "output": "3"},
    ]
    for record in records:
        write_lines("a.jsonl", [record])
        assert stored_text("a.jsonl") == expected, record
    Path("a.json").write_text(json.dumps([records[2]], indent=2))
    assert stored_text("a.json") == expected
    for cell in (json.dumps(messages), repr(messages)):
        write_csv("a.csv", [["id", "messages"], [1, cell]])
        assert stored_text("a.csv") == expected
    write_csv("a.csv", [["Rules", "Frage", "Daten", "Antwort"], ["Be brief.", "Add.", "1, 2", "3"]])
    flags = "--system-column Rules --prompt-column Frage --context-column Daten --answer-column Antwort"
    assert stored_text("a.csv", flags) == expected
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([records[0]]), "a.parquet")
    assert stored_text("a.parquet") == expected


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("hello", "the messages must be a list"),
        (["hello", "hi"], "message 1 has no role"),
        ([{"role": "tool", "content": "4"}], "message 1 has the role 'tool'"),
        ([{"role": "user"}], "message 1: the content is missing"),
        ([{"role": "assistant", "tool_calls": [{}]}], "message 1 calls a tool"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text, such as an image"),
        (turns("a", "b")[::-1], "refuses the conversation: 'Roles must alternate'"),
    ],
)
def test_a_bad_record_is_named_or_skipped_on_request(messages, problem):
    Path("t.jinja").write_text(TEMPLATES["mistral"][0])
    write_lines("a.jsonl", [{"messages": turns("a", "b")}, {"messages": messages}])
    command = f"{PREPROCESS} --trainpref a.jsonl --destdir data --chat-template t.jinja"
    message = refusal(command)
    assert "a.jsonl, line 2" in message
    assert problem in message
    printed = run(command, "--skip-bad-records").err
    assert "1 x bad records, left out" in printed
    assert "train: 1 conversations" in printed


def test_what_is_not_trained_on_is_reported():
    weighted = [each | {"weight": 0} for each in turns("a </s> b", "c")]
    printed = preprocess([weighted, turns("a"), turns("a", " ")]).err
    assert "2 x no answer, so the record is left out" in printed
    assert "2 x messages with the key 'weight'" in printed
    assert "1 x the spelling of a special token" in printed
    shown = run("inspect data --task instruction_tuning").out
    assert "</s> User: a <unk> b </s> Assistant: ⟦c </s>⟧" in shown
    command = f"{PREPROCESS} --trainpref chats.jsonl --destdir other --chat-template t.jinja"
    Path("t.jinja").write_text(TEMPLATES["chatml"][0])
    assert "could not learn to stop" in refusal(command)
    Path("t.jinja").write_text("User: {prompt}")
    assert "No answer can be located" in refusal(command)


def test_a_long_conversation_is_cut_without_an_end_token():
    long = "x " * 9
    preprocess([turns("a", "b b b b", long), turns("a", "b b b b b"), turns(long, "b"), turns("a", "b", long, "c")])
    task = InstructionTuningTask.setup(SupervisedConfig(data="data", tokens_per_sample=9))
    dataset = task.dataset(lmkit.Split("train"))
    batch = dataset.batch(np.arange(len(dataset)), 1, 1)
    assert [task.describe(batch, row).partition("Assistant: ")[2] for row in range(len(dataset))] == [
        "⟦b b b b </s>⟧",
        "⟦b b b b b⟧",
        "⟦b </s>⟧",
    ]
    assert batch["net_input"]["src_lengths"].tolist() == dataset.sizes(np.arange(3)).tolist() == [9, 9, 6]
    printed = run("inspect data --task instruction_tuning --tokens-per-sample 9").err
    assert "3 of 4 conversations are longer than --tokens-per-sample 9. 2 are cut, and 1 are left out" in printed
    assert "5 of 17 answer tokens" in printed


def check_export(model, conversations):
    """The export has the training's ids, and stops after each answer, in transformers and read back."""
    run("convert", model, "export --to huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    exported, again = transformers.AutoModelForCausalLM.from_pretrained("export"), lmkit.load("export")
    ids, answers = DataFolder("data").open("train"), DataFolder("data").open("train.answers")
    for index, messages in enumerate(conversations):
        assert tokenizer.apply_chat_template(messages)["input_ids"] == ids[index].tolist()
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
        assert exported.generate(**prompt, max_new_tokens=30)[0].tolist() == ids[index][: answers[index][-1]].tolist()
        assert again.chat(messages[:-1]) == messages[-1]["content"]


@pytest.mark.parametrize(
    ("tokenizer", "answer", "flags"),
    [
        ("sentencepiece --vocab-size 300", "drinks milk\nat night", ""),
        ("sentencepiece --vocab-size 300", "drinks milk", "--chat-template t.jinja"),
        ("whitespace", "drinks milk", ""),
    ],
)
def test_a_model_of_lmkit_learns_to_answer_and_to_stop(tokenizer, answer, flags):
    make_data("text", prose(40) + "User: Assistant:\n", flags=f"--tokenizer {tokenizer}")
    run("train text --task language_modeling --max-update 1 --save-dir base", SMALL)
    assert "has no chat template" in refusal("generate --path base --chat --prompt hello")
    conversations = [turns("the cat", answer), turns("the dog", "chews bones")]
    Path("t.jinja").write_text(TEMPLATES["mistral"][0])
    preprocess(conversations, f"--tokenizer base/checkpoint_last.pt {flags}")
    run("train data --finetune-from-model base --save-dir tuned", LEARN)
    handle = lmkit.load("tuned")
    assert handle.chat(["the cat", turns("the dog")]) == [answer, "chews bones"]
    assert handle.chat(turns("the cat"), beam=2) == answer
    assert handle.encode("the cat").tolist() == lmkit.load("base").encode("the cat").tolist()
    check_export("tuned", conversations)


@pytest.mark.parametrize("tokenizer", ["sentencepiece --vocab-size 300", "whitespace"])
def test_the_added_tokens_of_a_template_are_special_in_the_export(tokenizer):
    make_data("text", prose(40), flags=f"--tokenizer {tokenizer}")
    run("train text --task language_modeling --max-update 1 --save-dir base", SMALL)
    Path("t.jinja").write_text("{% for m in messages %}<|{{ m.role }}|> {{ m.content }} <|end|>\n{% endfor %}")
    Path("new.txt").write_text("<|user|>\n<|assistant|>\n<|end|>\n<pos>\n")
    conversations = [turns("the cat", "milk <pos>"), turns("the <|assistant|> cat", "milk")]
    preprocess(conversations, "--tokenizer base/checkpoint_last.pt --chat-template t.jinja --add-tokens new.txt")
    run("train data --finetune-from-model base --save-dir tuned", LEARN, "--max-update 1")
    run("convert tuned export --to huggingface")
    theirs, ids = transformers.AutoTokenizer.from_pretrained("export"), DataFolder("data").open("train")
    assert theirs.apply_chat_template(conversations[0])["input_ids"] == ids[0].tolist()
    assert theirs.decode(ids[0].tolist(), skip_special_tokens=True).split() == ["the", "cat", "milk", "<pos>"]
    assert ids[1].tolist().count(theirs.convert_tokens_to_ids("<|assistant|>")) == 1
    with pytest.raises(lmkit.UserError, match='"role": "system"'):
        lmkit.load("export").chat("the cat", system_prompt="Be brief.")


CHATS = [
    turns("the cat", "drinks\nmilk"),
    turns("the cat", "drinks\nmilk", "and", "the owl"),
    turns("and", "the bee"),
    turns("and", "the cow", system="moo"),
]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a Hugging Face base model, which was then tuned with a template that has another end token."""
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        size = len(chat_tokenizer("base"))
        options = {"vocab_size": size, "hidden_size": 32, "max_position_embeddings": 96, "num_hidden_layers": 1}
        torch.manual_seed(0)
        save_model("base", "llama", "CausalLM", bos_token_id=1, pad_token_id=None, **options)
        Path("t.jinja").write_text(TEMPLATES["gemma"][0])
        preprocess(CHATS, "--tokenizer base --chat-template t.jinja")
        run("train data --finetune-from-model base --save-dir tuned", LEARN, "--max-update 100")
    return folder


@pytest.fixture
def in_tuned(tuned, monkeypatch):
    monkeypatch.chdir(tuned)


def test_the_template_and_its_end_token_reach_the_export(in_tuned):
    check_export("tuned", CHATS)
    # A hub model's generation config may lack the token that its template ends an answer with.
    Path("export/generation_config.json").write_text('{"eos_token_id": 2}')
    assert lmkit.load("export").chat("and") == "the bee"
    rows = lmkit.predict("chats.jsonl", path="export", task="instruction_tuning")
    assert [row["answer"] for row in rows] == [messages[-1]["content"] for messages in CHATS]


def test_the_command_answers_prompts_and_holds_a_conversation(in_tuned, monkeypatch):
    command = "generate --path tuned --chat"
    assert run(command, "--prompt 'the cat' --prompt and").out == "drinks\nmilk\nthe bee\n"
    assert run(command, "--prompt and --system-prompt moo --stream").out == "the cow\n"
    Path("prompts.txt").write_text("the cat\nand\n")
    assert run(command, "--input prompts.txt --log-format json").rows()[1] == {"prompt": "and", "text": "the bee"}
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the cat\nand\n\nand\n")))
    assert run(command).out == "drinks\nmilk\nthe owl\nthe bee\n"
    cut = run(command, "--prompt and --max-new-tokens 1 --stream")
    assert cut.out == "the\n"
    assert "An answer was cut off" in cut.err
    assert "the model takes at most 96" in refusal(command, "--prompt", "x" * 100)
    assert "Add --chat" in refusal("generate --path tuned --prompt a --system-prompt b")
    with pytest.raises(lmkit.UserError, match="nothing to answer"):
        lmkit.load("tuned").chat(CHATS[0])


def test_predict_answers_each_record(in_tuned):
    write_csv("new.csv", [["id", "question", "answer"], ["q1", "and", ""], ["q2", "the cat", "purrs"]])
    assert run("predict new.csv --path tuned").rows() == [
        {"id": "q1", "answer": "the bee"},
        {"id": "q2", "answer": "drinks\nmilk", "reference": "purrs"},
    ]
    assert lmkit.predict("new.csv", path="tuned", max_new_tokens=1)[0]["answer"] == "the"


def test_the_loss_is_that_of_the_answers(in_tuned):
    handle, folder, losses = lmkit.load("base"), DataFolder("data"), []
    for index in range(len(CHATS)):
        ids = folder.open("valid")[index].tolist()
        log_probs = handle.log_probs(ids)
        for start, end in folder.open("valid.answers")[index].reshape(-1, 2):
            losses += [-float(log_probs[place - 1, ids[place]]) for place in range(start, end)]
    result = lmkit.validate("data", path="base", task="instruction_tuning")
    assert result["loss"] == pytest.approx(np.mean(losses) / np.log(2), rel=1e-4)


def test_a_tuned_model_is_still_a_language_model(in_tuned):
    assert lmkit.load("tuned").generate("the cat", max_new_tokens=2).startswith("the cat")
    make_data("text", prose(4), flags="--tokenizer tuned/checkpoint_last.pt")
    assert run("eval-lm text --path tuned --gen-subset valid --log-format json").rows()[0]["ppl"] > 1
    run("train text --task language_modeling --finetune-from-model tuned --max-update 1 --lr 1e-9 --save-dir more")
    assert lmkit.load("more").chat("and") == "the bee"
    assert "holds no conversations" in refusal("train text --finetune-from-model tuned --save-dir none")
    run(PREPROCESS, "--validpref chats.jsonl --tokenizer base --destdir plain")
    assert "has another chat template" in run("validate plain --path tuned").err
