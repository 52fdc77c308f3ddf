import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

import lmkit
from support import refusal, run
from support.speech import PLUGIN, TASK, USER, tiny_encoder, tones
from support.tables import write_lines

plugin = lmkit.import_user_dir(PLUGIN)
ROWS = [
    {"id": "../a", "question": "q0.wav", "passage": ["p0.flac", "p1.wav"], "answers": [[0.5, 1.0], [2.2, 2.5]]},
    {"id": "b", "question": "q1.wav", "passage": ["p0.flac", "p1.wav"], "segment": 1, "start": 0.2, "end": 0.5},
    {"id": "c", "question": "q0.wav", "passage": "p2.wav", "start": 0, "end": 1},
]


@pytest.fixture
def preprocess():
    Path("é dir").mkdir()
    for seed, (name, seconds, rate) in enumerate(
        [
            ("q0.wav", 0.5, 8000),
            ("q1.wav", 0.6, 16000),
            ("p0.flac", 2, 22050),
            ("p1.wav", 1, 16000),
            ("p2.wav", 1, 16000),
        ]
    ):
        soundfile.write(f"é dir/{name}", tones(seconds, rate, seed), rate)
    write_lines("é dir/a.jsonl", ROWS)
    files = "--trainpref 'é dir/a.jsonl' --validpref 'é dir/a.jsonl'"
    return f"preprocess {TASK} {files} --encoder {tiny_encoder()} --layer 2 --units 9"


def arrays(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix in (".bin", ".npy")}


def test_from_audio_to_a_clip_with_the_checkpoint_alone(preprocess):
    assert "train: 3 questions on 2 passages" in run(preprocess, "--destdir data").err
    row = run("train data --max-update 60 --validate-interval 30 --save-interval 99 --log-format json", TASK).rows()[-1]
    results = json.loads(Path("checkpoints/results_valid.json").read_text())
    assert row["frame_f1"] == results["frame_f1"] == row["best_frame_f1"] > 85
    assert [each["answers"] for each in results["predictions"]] == [[[0.5, 1], [2.2, 2.5]], [[2.2, 2.5]], [[0, 1]]]
    Path("data").rename("gone")
    predict = f"predict {USER} --path checkpoints/checkpoint_last.pt"
    found = run(predict, "'é dir/a.jsonl' --clip clips").rows()
    assert [(r["start"], r["end"]) for r in found] == [(r["start"], r["end"]) for r in results["predictions"]]
    assert sorted(path.name for path in Path("clips").iterdir()) == ["0-_a.wav", "1-b.wav", "2-c.wav"]
    run(predict, "'é dir/a.jsonl' --clip clips")  # its own clips may be replaced
    soundfile.write("clips/1-b.wav", tones(1, seed=4), 16000)
    assert "1-b.wav is in the way" in refusal(predict, "'é dir/a.jsonl' --clip clips")
    (one,) = run(predict, "'é dir/p2.wav' --question 'é dir/q0.wav' --clip answer.flac").rows()
    assert (one["start"], one["end"]) == (found[2]["start"], found[2]["end"])
    expected = tones(1, seed=4)[round(one["start"] * 16000) : round(one["end"] * 16000)]
    np.testing.assert_allclose(soundfile.read("answer.flac")[0], expected, atol=1e-4)
    assert "overwrite the input" in refusal(predict, "'é dir/p2.wav' --question 'é dir/q0.wav' --clip 'é dir/p2.wav'")
    run(preprocess, "--destdir other --seed 5")
    assert "other centroids" in refusal("validate other --path checkpoints/checkpoint_last.pt", USER)


def test_a_spreadsheet_gives_the_same_data(preprocess):
    lines = ["My answers;;;;;", "ID;Question;Passage;Start;End;Segment", "../a;q0.wav;p0.flac|p1.wav;0,5;1;"]
    lines += [
        "../a;q0.wav;p0.flac | p1.wav;2,2;2,5;",
        ";;;;;",
        "b;q1.wav;p0.flac|p1.wav;0,2;0,5;1",
        "c;q0.wav;p2.wav;0;1;",
    ]
    Path("é dir/a.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    run(preprocess, "--destdir plain")
    run(preprocess.replace("a.jsonl", "a.csv"), "--destdir sheet")
    assert arrays("plain") == arrays("sheet")


@pytest.mark.parametrize(("written", "stored"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_an_accent_finds_its_file_however_it_is_composed(preprocess, written, stored):
    run(preprocess, "--destdir plain")
    Path("é dir/q0.wav").rename(f"é dir/{stored}.wav")
    manifest = Path("é dir/a.jsonl")
    manifest.write_text(manifest.read_text().replace("q0.wav", f"{written}.wav"))
    run(preprocess, "--destdir accented")
    assert arrays("plain") == arrays("accented")


@pytest.mark.parametrize("stop", [2, 4])
def test_an_interrupted_extraction_goes_on(preprocess, monkeypatch, stop):
    preprocess += " --kmeans-minutes 0.01"
    run(preprocess, "--destdir whole")
    features, calls = plugin.speech_encoder.SpeechEncoder.features, []

    def counted(self, wave):
        calls.append(len(wave))
        if len(calls) == stop:
            raise KeyboardInterrupt
        return features(self, wave)

    monkeypatch.setattr(plugin.speech_encoder.SpeechEncoder, "features", counted)
    run(preprocess, "--destdir data", status=130)
    assert "were done before" in run(preprocess, "--destdir data").err
    assert len(calls) == 4 + 1  # each recording once, and the one that was interrupted
    assert arrays("whole") == arrays("data")
    assert not Path("data/.cache").exists()


def test_all_bad_audio_is_named_in_one_pass(preprocess):
    soundfile.write("é dir/silent.wav", np.zeros(8000), 8000)
    soundfile.write("é dir/short.wav", tones(0.01), 16000)
    Path("é dir/noise.mp3").write_text("no audio")
    for name in ("p0.flac", "p1.wav"):
        Path(f"é dir/cut-{name}").write_bytes(Path(f"é dir/{name}").read_bytes()[:9000])
    names = ["silent.wav", "short.wav", "noise.mp3", "cut-p0.flac", "cut-p1.wav", "missing.wav"]
    bad = [ROWS[2] | {"passage": name} for name in names] + [ROWS[2] | {"end": 7}, ROWS[2] | {"start": "soon"}]
    write_lines("é dir/a.jsonl", ROWS + bad)
    message = refusal(preprocess)
    wanted = [*names, "3 x damaged audio", "silent audio", "shorter than", "line 10: 0 to 7 of the 1.00 s", "line 11"]
    assert [part for part in wanted if part not in message] == []
    assert "train: 3 questions" in run(preprocess, "--bad-records skip").err


@pytest.mark.hub
def test_a_synthesised_answer_is_where_its_times_say():
    pytest.importorskip("piper")
    context = "It was late. After the long walk home through the rain, seventeen elephants came to dinner with us."
    asked = {"id": "x", "question": "Who came?", "answers": [{"text": "seventeen elephants", "answer_start": 56}]}
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": context, "qas": [asked]}]}]}))
    subprocess.run([sys.executable, PLUGIN / "synthesize.py", "squad.json", "said"], check=True)
    row = json.loads(Path("said/train.jsonl").read_text())
    wave, rate = plugin.audio.read_recording([Path("said", name) for name in row["passage"]], 16000)
    listen = transformers.pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", device="cpu")
    words = listen(wave, return_timestamps="word")["chunks"]
    start, end = row["answers"][0]
    heard = " ".join(word["text"] for word in words if start < np.mean(word["timestamp"]) < end)
    assert (len(row["passage"]), rate, heard.startswith("SEVENTEEN E"), heard.count(" ")) == (2, 16000, True, 1), words
