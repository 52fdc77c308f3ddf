"""Small data for every built-in task and bundled plugin."""

from pathlib import Path

from benchmarks.cues import write_cues
from lmkit import import_user_dir
from lmkit.bundled import EXAMPLES, bundled_plugins
from lmkit.registry import TASKS
from support import make_data, prose, run
from support.tables import table_files, write_lines

PLUGINS = " ".join(f"--user-dir {name}" for name in bundled_plugins())
NOISY = "--dropout 0.1 --attention-dropout 0.1"


def tasks_without_data(cases):
    """The registered tasks, built in or of a bundled plugin, that none of the cases of `every_task` trains."""
    for name in bundled_plugins():
        import_user_dir(name)
    ours = {name for name in TASKS.names() if TASKS.is_built_in(name) or EXAMPLES in Path(TASKS[name].source).parents}
    return ours - {flags.split()[2] for flags, _ in cases.values()}


def every_task():
    """The flags of each, and an input to predict for. Every epoch ends in a batch for which one rank has no peer."""
    lines = prose(9).splitlines()
    make_data("text", "\n".join(lines) + "\n", lines[0])
    Path("masked.txt").write_text("the <mask> drinks milk .\nthe dog <mask> bones <mask> night .\nthe owl\n")
    make_data("words", "a\nb\nc\nd\ne\n", "a b c d e")  # most batches have no target
    make_data("pairs", "\n\n".join(f"{line}\n{line}" for line in lines))
    write_lines("labelled.jsonl", [{"text": line, "label": "the cat" in line} for line in [*lines[1:], "the cat"]])
    asked = [{"question": line[:7], "context": line, "answers": [{"text": "the", "answer_start": 0}]} for line in lines]
    write_lines("asked.jsonl", asked)
    write_lines(
        "choices.jsonl",
        [
            {"context": line, "choices": ["no", line[4:7]][:: 1 - n % 2 * 2], "label": 1 - n % 2}
            for n, line in enumerate(lines)
        ],
    )
    for task, name in (("sentence_prediction", "labelled"), ("span_qa", "asked"), ("sentence_ranking", "choices")):
        run(f"preprocess --task {task} --trainpref {name}.jsonl --validpref {name}.jsonl --destdir {name}")
    tagged = [{"words": line.split(), "tags": ["O", "B-who"] + ["O"] * (line.count(" ") - 1)} for line in lines]
    write_lines("tagged.jsonl", tagged)
    run("preprocess --task token_classification --trainpref tagged.jsonl --validpref tagged.jsonl --destdir tagged")
    triplets = [{"anchor": line, "positive": line[4:], "negative": lines[n - 1][:-2]} for n, line in enumerate(lines)]
    write_lines("triplets.jsonl", triplets)
    write_lines("scored.jsonl", [{"text1": line, "text2": "the cat", "score": len(line)} for line in lines])
    run("preprocess --task sentence_embedding --trainpref triplets.jsonl --validpref scored.jsonl --destdir triplets")
    write_lines("chats.jsonl", [{"prompt": line[:7], "completion": line[8:]} for line in lines])
    run("preprocess --task instruction_tuning --trainpref chats.jsonl --validpref chats.jsonl --destdir chats")
    write_lines("sets.jsonl", [{"text": line, "labels": line.split()[1 : 1 + n % 3]} for n, line in enumerate(lines)])
    run(
        "preprocess --task sentence_prediction --multi-label",
        "--trainpref sets.jsonl --validpref sets.jsonl --destdir sets",
    )
    Path("lines.from").write_text("".join(f"{line.upper()}\n" for line in lines))
    Path("lines.to").write_text("".join(f"{line[4:]}\n" for line in lines))
    run("preprocess -s from -t to --trainpref lines --validpref lines --destdir parallel")
    tables = table_files(count=2)
    run("preprocess --task hybrid_table_mlm --destdir records --valid-share 0.3", PLUGINS, tables)
    run(
        "preprocess --task table_qa --trainpref questions.jsonl --validpref questions.jsonl --destdir tqa",
        PLUGINS,
        tables,
    )
    for split in ("train", "dev"):
        write_cues(Path("dual"), split, [64, 90, 70], seed=0)
    run("preprocess --task speech_span_qa --dual-dir dual --destdir units", PLUGINS)
    encoder, by_line = f"--encoder-layers 2 --encoder-embed-dim 16 {NOISY}", "--sample-break-mode eos --batch-size 2"
    decoder = f"text --task language_modeling --decoder-embed-dim 16 {NOISY} {by_line}"
    both = f"--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 16 {NOISY}"
    run("train", decoder, "--max-update 1 --seed 7 --cpu --save-dir teacher")
    return {
        "masked": (
            f"text --task masked_lm {encoder} {by_line} --mask-prob 0.4 --checkpoint-activations",
            "masked.txt",
        ),
        "empty": (f"words --task masked_lm {encoder} {by_line} --batch-size 1 --mask-prob 0.2", None),
        "causal": (decoder, "text.train.txt"),
        "bert": (f"pairs --task bert_pretraining {encoder} --batch-size 2", "masked.txt"),
        "classes": (f"labelled --task sentence_prediction {encoder} --batch-size 2", "labelled.jsonl"),
        "sets": (f"sets --task sentence_prediction {encoder} --batch-size 2 --threshold 0.2", "sets.jsonl"),
        "choices": (f"choices --task sentence_ranking {encoder} --batch-size 2", "choices.jsonl"),
        "spans": (f"asked --task span_qa {encoder} --batch-size 2", "asked.jsonl"),
        "tags": (f"tagged --task token_classification {encoder} --batch-size 2", "text.train.txt"),
        "embedding": (f"triplets --task sentence_embedding {encoder} --batch-size 2", "text.train.txt"),
        "chats": (
            f"chats --task instruction_tuning --decoder-embed-dim 16 {NOISY} --batch-size 2",
            "chats.jsonl --max-new-tokens 3",
        ),
        "translation": (f"parallel --task translation {both} --batch-size 2", "lines.from --max-len-b 3"),
        "bart": (f"text --task denoising {both} {by_line}", None),
        "t5": (f"text --task span_corruption {both} {by_line} --checkpoint-activations", None),
        "tables": (f"records --task hybrid_table_mlm {encoder} --batch-size 3", "masked.txt"),
        "table_qa": (f"tqa --task table_qa {encoder} --batch-size 12", f"questions.jsonl {tables}"),
        "speech": (f"units --task speech_span_qa {encoder} --batch-size 5", "units --gen-subset valid"),
        "plugin": (f"text --task replaced_tokens --width 16 {by_line}", "text.train.txt"),
        "electra": (f"text --task electra {encoder} --encoder-attention-heads 2 {by_line} --mask-prob 0.4", None),
        "alibi": (f"{decoder} --arch alibi", "text.train.txt"),
        "student": (f"{decoder} --criterion distillation --teacher teacher/checkpoint_last.pt", None),
    }
