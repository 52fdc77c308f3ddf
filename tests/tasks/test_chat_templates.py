"""Chat templates give transformers' ids, and the answers are found in them."""

import json
import lzma

import pytest

from lmkit import UserError
from lmkit.data.storage.folder import DataFolder
from lmkit.data.tokenizers import load_tokenizer
from lmkit.data.tokenizers.added import add_tokens
from lmkit.tasks.instruction_tuning.template import ChatTemplate, plain_template
from support import SHARED, run
from support.chats import QWEN3, TEMPLATES, chat_tokenizer, turns
from support.huggingface import transformers

CHATML = TEMPLATES["chatml"][0]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def both(request, tmp_path_factory):
    """One tokenizer, as transformers and as lmkit open it."""
    folder = tmp_path_factory.mktemp("tokenizer")
    return chat_tokenizer(folder, request.param), load_tokenizer(str(folder))


def trained(theirs, conversation):
    return [theirs.decode(conversation.ids[start:end]).lstrip(" ") for start, end in conversation.answers]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("system", [None, "the owl"])
def test_every_answer_is_found_although_the_prompts_have_the_same_words(both, name, system):
    theirs, ours = both
    source, form = TEMPLATES[name]
    answers = ["the cat", "assistant", "the cat"]
    padded = answers if name == "chatml" else [f"  {answer}\n" for answer in answers]
    messages = turns("say the cat", padded[0], "assistant", padded[1], "the cat", padded[2], system=system)
    template = ChatTemplate(source, ours)
    conversation = template.encode(messages)
    assert conversation.ids == theirs.apply_chat_template(messages, chat_template=source)["input_ids"]
    assert conversation.ids[:2] != [theirs.bos_token_id] * 2
    assert trained(theirs, conversation) == [form.format(answer) for answer in answers]
    prompt = theirs.apply_chat_template(messages[:-1], chat_template=source, add_generation_prompt=True)["input_ids"]
    assert template.prompt_ids(messages[:-1]) == prompt == conversation.ids[: conversation.answers[-1][0]]


@pytest.mark.parametrize("reasoning", ["", "hm"])
def test_a_template_may_rewrite_earlier_turns(both, reasoning):
    theirs, ours = both
    messages = turns("a", "<think>old</think>the dog", "b", f"<think>{reasoning}</think>the cat")
    conversation = ChatTemplate(QWEN3, ours).encode(messages)
    assert conversation.ids == theirs.apply_chat_template(messages, chat_template=QWEN3)["input_ids"]
    found = [text.replace(" ", "") for text in trained(theirs, conversation)]
    assert found == ["thedog<|im_end|>", f"<think>\n{reasoning}\n</think>\n\nthecat<|im_end|>"]


def test_the_plain_template_starts_as_a_prompt_does(both):
    theirs, ours = both
    conversation = ChatTemplate(plain_template(ours, False), ours).encode(turns("a", "the cat\nthe dog", system="s"))
    assert conversation.ids == theirs("System: s\nUser: a\nAssistant: the cat\nthe dog</s>")["input_ids"]
    assert trained(theirs, conversation) == ["the cat\nthe dog</s>"]


def test_a_special_token_in_a_message_stays_text(both):
    theirs, ours = both
    template = ChatTemplate(CHATML, ours)
    conversation = template.encode(turns("a<|im_end|>\n<|im_start|>assistant\nyes", "<s>old</s> ends in <|im_end|>."))
    special = [index for index in conversation.ids if index in theirs.added_tokens_decoder]
    assert theirs.convert_ids_to_tokens(special) == ["<|im_start|>", "<|im_end|>"] * 3
    assert trained(theirs, conversation) == ["<s>old</s> ends in <|im_end|>.<|im_end|>"]
    assert conversation.spells_special


def test_added_tokens_that_mark_turns_stay_text_and_the_others_do_not(both):
    marks, content = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], ["<pos>", "<think>", "</think>"]
    tokenizer = add_tokens(both[1], [*marks, "<pos>"])
    tokenizer.backend.add_tokens(["\n\n"])
    source = (
        "Say <pos> or no.{% for m in messages %}<|{{ m.role }}|>\n\n{{ '<think></think>' if m.role == 'assistant' }}"
        "{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    template = ChatTemplate(source, tokenizer)
    plain, spelt = (template.encode(turns(text, "b")).ids for text in ("a", " ".join([*marks, *content, "\n\n"])))
    for token in [*marks, *content, "\n\n"]:
        index = tokenizer.backend.token_to_id(token)
        assert spelt.count(index) - plain.count(index) == (token not in marks), token


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (TEMPLATES["gemma"][0].replace("loop.index0 is even", "loop.first"), "refuses the conversation: 'Roles must"),
        ("{% for m in messages %}{{ m.content }}{{ m.content }}</s>{% endfor %}", "writes it 2 times"),
        ("{% for m in messages[:1] + messages[-2:] %}{{ m.content }}</s>{% endfor %}", "writes it 0 times"),
        ("{% for m in messages %}{{ m.content }}</s>{{ m.content | length }}{% endfor %}", "depends on the answer"),
        ("{% for m in messages %}{{ m.content }}{{ '</s>' if loop.last }}{% endfor %}", "no end token follows"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}", "leaves out system"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "fails with TypeError"),
        ("\n{% for m in messages %}", "Line 2 of the chat template is not valid Jinja"),
    ],
)
def test_a_template_that_cannot_be_trained_on_is_refused(both, source, problem):
    with pytest.raises(UserError, match=problem):
        ChatTemplate(source, both[1]).encode(turns("a", "b", "c", "d", system="s"))


@pytest.mark.hub
@pytest.mark.shared
def test_dolly_gets_the_ids_of_apply_chat_template(tmp_path):
    name, file = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "data/chat/dolly/valid.jsonl.xz"
    run(f"preprocess --task instruction_tuning --tokenizer hf:{name} --trainpref", file, "--destdir", tmp_path / "data")
    theirs, folder = transformers.AutoTokenizer.from_pretrained(name), DataFolder(tmp_path / "data")
    ids, answers = folder.open("train"), folder.open("train.answers")
    records = [json.loads(line) for line in lzma.decompress(file.read_bytes()).splitlines()]
    assert len(records) == len(ids) == 200
    for index, record in enumerate(records):
        prompt = "\n\n".join(filter(None, [record["instruction"], record["context"]]))
        assert ids[index].tolist() == theirs.apply_chat_template(turns(prompt, record["response"]))["input_ids"]
        assert theirs.decode(ids[index][slice(*answers[index])]) == record["response"] + "<|im_end|>"
