"""The manual's commands, as they stand but for their length, and its links."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import soundfile

from benchmarks.cues import write_cues
from support import ROOT, make_data, prose, run, spawn
from support.speech import tiny_encoder, tones
from support.tables import table_files, write_lines

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
# Commands that need what a test cannot have. Most have tests of their own.
ELSEWHERE = re.compile(
    r"^(make|sbatch|python -m benchmarks|pip|git|cd|lmkit-harness) "
    r"|FAIRSEQ/|hf:allenai/|install-fairseq|prepare_multi30k|--cascade"
)
NEW_PROCESS = re.compile(r"--distributed-world-size|--user-dir (my_|examples/translation_moe)")
SMALLER = {
    "--arch bert_base": "--arch bert_small",
    "hf:facebook/wav2vec2-base-960h": "encoder --units 8",
    "hf:distilbert/distilroberta-base": "roberta",
    "hf:sentence-transformers/all-MiniLM-L6-v2": "minilm",
    "hf:sentence-transformers/paraphrase-MiniLM-L3-v2": "minilm",
    "hf:google-t5/t5-small": "t5",
    "hf:gpt2": "hf:distilbert/distilgpt2",
    "--tokenizer hf:HuggingFaceTB/SmolLM2-135M ": "--tokenizer smol ",
    "--finetune-from-model hf:HuggingFaceTB/SmolLM2-135M ": "--finetune-from-model smol ",
    "--vocab-size 8000": "--vocab-size 600",
    "--vocab-size 4000": "--vocab-size 600",
    "--few-shot 16 ": "--few-shot 2 ",
    "--tokens-per-sample 32 --batch-size 32": "--tokens-per-sample 64 --batch-size 2",
    "--split 949,50,1": "--split 3,1,0",
    "--split 98,2": "--split 3,1",
    "bert/english.yaml": "bert/english.yaml --encoder-layers 1 --encoder-embed-dim 24 --batch-size 2 --update-freq 1",
    "bert/chinese.yaml": "bert/chinese.yaml --encoder-layers 1 --encoder-embed-dim 24 --batch-size 2 --update-freq 1",
    "gpt2/config.yaml": "gpt2/config.yaml --decoder-layers 1 --decoder-embed-dim 32 --batch-size 2",
    "--num-epoch-checkpoints 10": "--num-epoch-checkpoints 2",
    "task.data=data": "task.data=data max_update=2",
}


def blocks(page, kinds="sh|python"):
    return re.findall(rf"```({kinds})\n(.*?)```", page.read_text(), re.DOTALL)


def needs_fairseq(page):
    return any("install-fairseq" in code for _, code in blocks(page))


def write_inputs(text):
    """The files that the page names."""
    lines = prose(60).splitlines()
    documents = "\n\n".join("\n".join(lines[n : n + 3]) for n in range(0, 60, 3)) + "\n"
    for name in (
        "train.txt",
        "valid.txt",
        "wiki.txt",
        "wiki.test.raw",
        "corpus.train.txt",
        "corpus.test.txt",
        "lines.txt",
    ):
        Path(name).write_text(documents)
    Path("corpus").mkdir()
    Path("corpus/a.txt.xz").write_text(documents)
    Path("vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(documents.split()))])
    )
    write_lines("zh.jsonl", [{"text": f"今天是{n}号。天气很好。我们去公园。"} for n in range(20)])
    for name in ("train.tsv", "dev.tsv", "new.csv"):
        rows = [("text", "label"), *((line, "cat" if "cat" in line else "other") for line in lines[:16])]
        Path(name).write_text("".join((",", "\t")[name.endswith("tsv")].join(row) + "\n" for row in rows))
    asked = [{"id": n, "question": "who ?", "answers": [{"text": "the", "answer_start": 0}]} for n in range(4)]
    for name in ("train-v2.0.json", "dev-v2.0.json"):
        Path(name).write_text(json.dumps({"data": [{"paragraphs": [{"context": lines[0], "qas": asked}]}]}))
    write_lines("choices.jsonl", [{"context": line, "choices": ["a", "b"], "label": 0} for line in lines[:4]])
    write_lines("piqa.jsonl", [{"goal": line, "sol1": "a", "sol2": "b"} for line in lines[:2]])
    Path("piqa-labels.lst").write_text("0\n1\n")
    Path("emotions.txt").write_text("joy\nfear\n")
    for name in ("comments.tsv", "comments.dev.tsv"):
        Path(name).write_text(f"{lines[0]}\t0,1\n{lines[1]}\t1\n")
    for name in ("train.conll", "dev.conll"):
        Path(name).write_text("".join(f"the\tO\n{line.split()[1]}\tB-animal\n\n" for line in lines[:16]))
    for name in ("reviews.train", "reviews.valid"):
        Path(name).write_text("".join(f"__label__{line.split()[1]} {line}\n" for line in lines[:16]))
    write_lines("triplets.jsonl", [{"anchor": line, "positive": line[4:], "negative": "no"} for line in lines[:4]])
    for name in ("sts-dev.csv", "sts-test.csv"):
        Path(name).write_text("".join(f"main-news\tMSRpar\t2012\t{n}\t{n}\t{lines[n]}\tthe cat\n" for n in range(4)))
    write_lines("questions.jsonl", [{"question": "who ?", "context": lines[0]}])
    for name in {"corpus_text_sentence", "my_corpus_text_sentence"} & set(text.split()):
        run("preprocess --trainpref train.txt --tokenizer vocab.txt --dataset-impl megatron --destdir", name + "-made")
        for suffix in (".bin", ".idx"):
            shutil.copy(f"{name}-made/train{suffix}", name + suffix)
    for name in ("wiki", "books") if "--data-path 0.7" in text else ():
        make_data(name, documents)
    for prefix in re.findall(r"--(?:train|valid|test)pref (\S+)", text) if "--source-lang" in text else ():
        if "." not in prefix:
            Path(prefix).parent.mkdir(exist_ok=True)
            pairs = lines if "train" in prefix else lines[:4]
            Path(f"{prefix}.en").write_text("".join(f"{line}\n" for line in pairs))
            Path(f"{prefix}.de").write_text("".join(f"{line[::-1]}\n" for line in pairs))
    for name in ("papers.jsonl", "papers.dev.jsonl"):
        write_lines(name, [{"abstract": lines[:3], "summary": line} for line in lines[:4]])
    if "hf:google-t5/t5-small" in text:
        import transformers

        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained("t5")
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained("t5")
    if "dolly.train.jsonl" in text:
        from support.chats import chat_tokenizer
        from support.huggingface import save_model

        save_model("smol", "llama", "CausalLM", vocab_size=len(chat_tokenizer("smol")), max_position_embeddings=128)
        for name in ("dolly.train.jsonl", "dolly.valid.jsonl"):
            write_lines(name, [{"instruction": "who ?", "context": "", "response": line} for line in lines[:4]])
    if "--tables" in text:
        table_files(count=12)
        Path("people.csv").write_text("Name,Town\nAda Lovelace,London\n")
    if "talk.wav" in text:
        Path("said").mkdir()
        tiny_encoder()
        for seed, name in enumerate(("talk.wav", "question.wav")):
            soundfile.write(name, tones(1, seed=seed), 16000)
        for split in ("train", "valid"):
            write_lines(
                f"said/{split}.jsonl", [{"question": "../question.wav", "passage": "../talk.wav", "answers": [[0, 1]]}]
            )
        write_cues(Path("NMSQA"), "train", [64], seed=0)
    if "hf:distilbert/distilroberta-base" in text:
        import transformers

        transformers.AutoTokenizer.from_pretrained("distilbert/distilroberta-base").save_pretrained("roberta")
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 514}
        transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes)).save_pretrained("roberta")
    if "hf:sentence-transformers/" in text:
        import transformers

        transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained("minilm")
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("minilm")
    if re.search(r"lmkit-\S+( \w+)? data ", text) and "--destdir data" not in text:
        make_data("data", documents, flags="--tokenizer char")
    if 'lmkit.load("checkpoints' in text and "lmkit-train" not in text:
        run("train", make_data("data", documents, flags="--tokenizer char"), "--task masked_lm --max-update 1")


def commands(block, variables):
    for line in block.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda name: variables[name[1]], line)
        if assignment := re.fullmatch(r"(\w+)=(.*)", line):
            variables[assignment[1]] = shlex.split(assignment[2])[0]
        elif line and not ELSEWHERE.search(line):
            for large, small in SMALLER.items():
                line = line.replace(large, small)
            program, *rest = shlex.split(line, comments=True)
            assert program.startswith("lmkit-"), line
            more = {"lmkit-train": "--max-update 2", "lmkit-generate": "--max-new-tokens 3"}.get(program, "")
            if "--max-len-b" in rest:
                more = ""
            yield f"{shlex.join([program, *rest])} {more} {'--only seed' * (rest[:1] == ['check'])}"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            marks=[pytest.mark.hub] * any("hf:" in code for _, code in blocks(page))
            + [pytest.mark.fairseq] * needs_fairseq(page),
            id=str(page.relative_to(ROOT)),
        )
        for page in PAGES
        if any(re.search(r"^lmkit-|lmkit\.load", code, re.MULTILINE) for _, code in blocks(page))
    ],
)
def test_the_commands_run(page, monkeypatch, request):
    if needs_fairseq(page):
        request.getfixturevalue("real_fairseq")
    write_inputs("".join(code for _, code in blocks(page)))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the cat\n")))
    variables, scope = {}, {}
    for kind, code in blocks(page):
        if plugin := re.match(r"# (\w+\.py)\n", code):
            Path(plugin[1]).write_text(code)
        elif kind == "python" and re.search(r"lmkit\.load|transformers", code):
            with contextlib.redirect_stdout(io.StringIO()):
                exec("import lmkit\n" + code.replace("hf:gpt2", SMALLER["hf:gpt2"]), scope)
        for command in commands(code, variables) if kind == "sh" else ():
            assert (spawn if NEW_PROCESS.search(command) else run)(command).status == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = Path(os.path.normpath(page.parent / path)) if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
