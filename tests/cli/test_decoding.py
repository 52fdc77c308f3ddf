"""lmkit-generate and lmkit-interactive with encoder-decoders."""

import contextlib
import io
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import sacrebleu

import lmkit
from support import REFERENCE, fairseq, refusal, run

THEIRS = REFERENCE / "translation"
FAIRSEQS = (THEIRS / "data", "--path", THEIRS / "late.pt")  # a model of fairseq, for text with BPE marks
OURS = "data --path model.pt"  # a model with its own SentencePiece tokenizer
TINY = " ".join(f"--{side}-layers 1 --{side}-embed-dim 32" for side in ("encoder", "decoder"))


def raw_lines(name):
    return [line.replace("@@ ", "").replace(" .", ".") for line in (THEIRS / name).read_text().splitlines()]


SOURCES, REFERENCES = raw_lines("test.de"), raw_lines("test.en")
REFERENCES[0] = "the baker paints two ｇoats ☃."  # the tokenizer cannot give this back


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("decoding")
    with contextlib.chdir(made):
        for name in ("train.de", "train.en", "valid.de", "valid.en", "test.de"):
            Path(name).write_text("\n".join(raw_lines(name)) + "\n")
        Path("test.en").write_text("\n".join(REFERENCES) + "\n")
        splits = "--trainpref train --validpref valid --testpref test"
        run("preprocess -s de -t en", splits, "--destdir data --tokenizer sentencepiece --vocab-size 110")
        run("train data --task translation", TINY, "--batch-size 16 --max-update 80 --warmup-updates 5 --lr 0.01 --cpu")
        shutil.move("checkpoints/checkpoint_last.pt", "model.pt")
    return made


@pytest.fixture
def ours(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return lmkit.load("model.pt")


def column(out, kind):
    """The last column of the lines of one kind, by sentence."""
    found = sorted(re.findall(rf"^{kind}-(\d+)\t(.*)", out, re.MULTILINE), key=lambda line: int(line[0]))
    return [text.rpartition("\t")[2] for _, text in found]


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_a_model_with_its_own_tokenizer_gets_sacrebleu_against_the_raw_references(ours):
    out = run("generate", OURS).out
    translations = ours.translate(SOURCES)
    assert [column(out, kind) for kind in "TD"] == [REFERENCES, translations]
    assert column(out, "S")[:3] == SOURCES[:3] and column(out, "H")[0].startswith("▁")
    expected = sacrebleu.corpus_bleu(translations, [REFERENCES])
    assert expected.score > 10
    assert out.splitlines()[-1].startswith(f"Generate test with beam=5: {expected} [sacreBLEU, nrefs:1|case:mixed|")
    assert column(run("generate", OURS, "--remove-bpe").out, "H") == translations


def test_json_has_a_row_for_each_sentence_and_then_the_result(ours):
    *rows, result = run("generate", OURS, "--beam 3 --nbest 2 --scoring chrf --log-format json").rows()
    expected = ours.translate(SOURCES, beam=3, nbest=2)
    assert [[each["text"] for each in row["hypotheses"]] for row in rows] == expected
    assert result["chrf"] == sacrebleu.corpus_chrf([best for best, _ in expected], [REFERENCES]).score
    assert lmkit.generate("data", path="model.pt", beam=3, nbest=2, scoring="chrf") == result | {"outputs": rows}
    assert run("generate", OURS, "--beam 3 --scoring chrf --quiet --log-format json").rows() == [result]


def test_shards_together_are_the_whole_split_also_when_sampling(ours, monkeypatch):
    command = f"generate {OURS} --sampling --seed 3"
    whole = run(command).out
    monkeypatch.setattr("lmkit.api.splits._TOKENS_AT_A_TIME", 20)
    for shard in (0, 1):
        out = run(command, f"--num-shards 2 --shard-id {shard} --results-path results --batch-size 2").out
        assert re.fullmatch(r"Generate test with beam=1: BLEU.*\n", out)
    written = "".join(path.read_text() for path in Path("results").iterdir())
    assert column(written, "D") == column(whole, "D") and written.count("Generate test") == 2


def test_a_split_without_references_has_no_score(ours):
    run("preprocess -s de -t en --testpref test --only-source --destdir blind --tokenizer model.pt")
    result = run("generate blind --path model.pt")
    assert column(result.out, "D") == ours.translate(SOURCES)
    assert "T-" not in result.out and "BLEU" not in result.out and "no references" in result.err
    assert "--prefix-size needs references" in refusal("generate blind --path model.pt --prefix-size 1")


def test_long_sources_are_refused_skipped_or_cut(ours):
    short = [text for text in SOURCES if len(ours.encode(text)) <= 14]
    command = f"generate {OURS} --max-source-positions 14 --beam 1"
    assert f"{len(SOURCES) - len(short)} of {len(SOURCES)} sources have more than the 14 tokens" in refusal(command)
    skipping = run(command, "--skip-invalid-size-inputs-valid-test")
    assert column(skipping.out, "D") == ours.translate(short, beam=1) and "left out" in skipping.err
    cutting = run(command, "--truncate-source")
    assert len(column(cutting.out, "D")) == len(SOURCES) and "--truncate-source" in cutting.err


def test_the_references_scores_give_the_loss_of_validation(ours):
    *rows, result = run(
        "generate", OURS, "--gen-subset valid --score-reference --max-tokens 50 --log-format json"
    ).rows()
    scores = [score for row in rows for score in row["hypotheses"][0]["positional_scores"]]
    loss = lmkit.validate("data", path="model.pt", label_smoothing=0.0)["loss"]
    assert -sum(scores) / len(scores) == pytest.approx(loss, rel=1e-4) and result["bleu"] == pytest.approx(100)


def test_prompts_are_translated(ours, monkeypatch):
    expected = ours.translate(SOURCES[:2], beam=2)
    assert run("generate model.pt --beam 2 --prompt", f"'{SOURCES[0]}'").out == f"{expected[0]}\n"
    pipe(monkeypatch, f"{SOURCES[0]}\n\n{SOURCES[1]}".encode())
    assert run("generate --path model.pt --beam 2").out.splitlines() == [expected[0], "", expected[1]]
    assert [
        row["text"] for row in lmkit.generate(path=["model.pt"] * 2, prompt=SOURCES[:2], beam=2)["outputs"]
    ] == expected


def test_interactive_keeps_the_lines_aligned(ours, monkeypatch):
    lines = [SOURCES[0], " ", "boot " * 40, SOURCES[2]]
    first, last = ours.translate([lines[0], lines[3]])
    Path("input.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    command = "interactive --path model.pt --max-source-positions 30"
    assert "input.txt, line 3 has" in refusal(command, "--input input.txt")
    command += " --skip-invalid-size-inputs-valid-test"
    assert column(run(command, "--input input.txt --buffer-size 2").out, "D") == [first, "", "", last]
    pipe(monkeypatch, Path("input.txt").read_bytes())
    assert [row["text"] for row in run(command, "--log-format json").rows()] == [first, "", "", last]
    pipe(monkeypatch, b"boot\nb\xe4cker\n")
    assert "Standard input, line 2 is not valid UTF-8" in refusal(command)


def test_a_typed_line_is_answered_before_the_next_is_read_and_a_mistake_does_not_end_the_session(ours, monkeypatch):
    typed, answered = [b"das boot\n", b"b\xe4cker\n", b"den zaun\n", b""], []

    class Keyboard(io.RawIOBase):
        def readable(self):
            return True

        def isatty(self):
            return True

        def read1(self, size):
            answered.append(len(column(out.getvalue(), "D")))
            return typed.pop(0)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Keyboard()))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert lmkit.cli.main(["interactive", "--path", "model.pt"]) == 0
    assert answered == [0, 1, 1, 2]


def test_raw_text_is_tokenised_as_the_data_was():
    Path("codes").write_text("#version: 0.2\nd e\nde r</w>\ne r</w>\nb ä\nbä c\nbäc k\n")
    Path("input.txt").write_text("der bäcker.\n")
    out = run("interactive", *FAIRSEQS, "--input input.txt --tokenizer moses --bpe subword_nmt --bpe-codes codes").out
    assert column(out, "S") == ["der bäck@@ er ."]
    assert column(out, "D") == [column(out, "H")[0].replace("@@ ", "").replace(" .", ".")]


@pytest.mark.fairseq
@pytest.mark.parametrize("flags", ["--score-reference --remove-bpe", "--prefix-size 3 --beam 2"])
def test_the_lines_are_those_of_fairseq_generate(flags):
    expected = fairseq("fairseq-generate", *FAIRSEQS, flags, "--cpu --num-workers 0")
    out = run("generate", *FAIRSEQS, flags, "--cpu --num-workers 0").out
    for kind in "STHD":
        assert column(out, kind) == column(expected, kind) != []
    for ours, theirs in zip(column(out, "P"), column(expected, "P"), strict=True):
        assert list(map(float, ours.split())) == pytest.approx(list(map(float, theirs.split())), abs=2e-4)
    assert re.search("Generate test.*", expected)[0] in out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--print-alignment hard", "--print-alignment is not supported: lmkit does not use word alignments"),
        ("--diverse-beam-groups=2", "--diverse-beam-groups is not supported"),
        ("--remove-bpe bytes", "--remove-bpe does not take 'bytes'"),
        ("--bpe-codes codes", "--bpe-codes is for --bpe subword_nmt"),
        ("--gen-subset tset", "has no split 'tset'"),
        ("--num-shards 2 --shard-id 2", "must be below --num-shards"),
        ("--prompt a --scoring chrf", "--scoring is for a split"),
        ("--num-samples 2", "--num-samples is for prompts"),
        ("--prompt a --bpe subword_nmt", "needs --bpe-codes"),
        ("--model-overrides \"{'dropuot': 0}\"", "Did you mean dropout"),
        ("--source-lang en --target-lang de", "dictionary"),
    ],
)
def test_mistakes_are_named(flags, message):
    assert message in refusal("generate", *FAIRSEQS, flags)


def test_the_data_and_the_model_must_belong_together(ours):
    assert "has another dictionary than the data" in refusal("generate", THEIRS / "data", "--path model.pt")
    assert "data is a data folder. Name the model too" in refusal("generate data")
    Path("options.yaml").write_text("path: model.pt\nquiet: true\nbeam: 1\n")
    assert (
        run("generate data --config options.yaml").out
        == run("generate", OURS, "--quiet --beam 1 --task translation").out
    )


@pytest.mark.parametrize("command", ["generate", "interactive"])
def test_a_config_file_may_be_a_pipe_which_can_be_read_only_once(command):
    Path("input.txt").write_text("der zaun\n")
    reader, writer = os.pipe()
    os.write(writer, b"nbest: 2\nlog_format: json\n")
    os.close(writer)
    (row,) = run(command, *FAIRSEQS, f"--input input.txt --num-workers 0 --config /dev/fd/{reader}").rows()
    os.close(reader)
    assert len(row["hypotheses"]) == 2


def test_a_pretraining_task_decodes_its_own_samples():
    command = ("generate", THEIRS / "text", "--path", THEIRS / "bart.pt", "--gen-subset valid --beam 1 --max-len-b 5")
    out = run(*command).out
    assert "<mask>" in "".join(column(out, "S")) and len(column(out, "T")) == len(column(out, "H")) > 1


def test_the_limit_on_target_positions_bounds_the_output(ours):
    *rows, _ = run("generate", OURS, "--max-target-positions 5 --beam 2 --log-format json").rows()
    assert max(len(row["hypotheses"][0]["positional_scores"]) for row in rows) == 5


def test_predict_takes_the_options_of_decoding(ours):
    rows = run("predict test.de --path model.pt --beam 2 --max-len-b 4").rows()
    assert [row["translation"] for row in rows] == ours.translate(SOURCES, beam=2, max_len_b=4)


def test_a_causal_model_has_a_beam_and_no_splits(causal):
    expected = lmkit.load(causal).generate("the bee", beam=3, nbest=2)
    assert run("generate", causal, "--prompt 'the bee' --beam 3 --nbest 2").out.splitlines() == expected
    assert run("generate", causal, "--prompt 'the bee' --beam 3 --stream").out.splitlines() == expected[:1]
    sampling = ("generate", causal, "--prompt the --top-p 0.99 --seed 3")
    assert run(*sampling, "--nbest 4").out == run(*sampling, "--num-samples 4").out
    assert "--gen-subset is for an encoder-decoder" in refusal("generate data --gen-subset valid --path", causal)
    assert "use lmkit-generate" in refusal("interactive --path", causal)


def test_a_prompt_may_be_a_numpy_array_of_ids(causal):
    model = lmkit.load(causal)
    ids, options = model.encode("the bee"), {"greedy": True, "max_new_tokens": 3}
    assert model.generate(ids.numpy(), **options).tolist() == model.generate(ids, **options).tolist()


def test_a_table_that_is_read_as_lines_gets_a_warning():
    Path("table.csv").write_text("id,source\n")
    for command in ("generate", "interactive"):
        assert "table.csv looks like a table" in run(command, *FAIRSEQS, "--input table.csv --max-len-b 2").err


def test_a_search_that_allows_no_output_names_the_option():
    result = run("generate", *FAIRSEQS, "--prompt der --no-repeat-ngram-size 1 --min-len 190 --log-format json")
    assert result.rows()[0]["hypotheses"][0]["score"] is None
    assert "Raise --no-repeat-ngram-size" in result.err and "length limit" not in result.err
