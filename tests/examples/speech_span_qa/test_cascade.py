import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import lmkit
from support import SHARED, refusal, run
from support.speech import PLUGIN, USER, tiny_encoder, tones
from support.tables import write_lines

plugin = lmkit.import_user_dir(PLUGIN)
Word = plugin.recognizer.Word
SAID = {1: "who makes honey", 2: "who eats grass", 3: "", 8: "the bee makes honey the cow eats grass"}  # by seconds


class Listener:
    """Tells the recordings apart by their lengths. In the passage, each word lasts a second."""

    rate = 8000

    def __init__(self, *arguments):
        self.heard = Listener.heard = []

    def words(self, wave):
        self.heard.append(round(len(wave) / self.rate))
        return [Word(text, float(at), at + 1.0) for at, text in enumerate(SAID[self.heard[-1]].split())]


@pytest.fixture
def cascade(monkeypatch):
    monkeypatch.setattr(plugin.cascade, "Recognizer", Listener)
    for seconds in (1, 2, 3, 4, 8):
        soundfile.write(f"{seconds}.wav", tones(seconds), 16000)
    answers = {1: "bee", 2: "the cow"}
    rows = [
        {
            "question": SAID[n].capitalize() + "?",
            "context": SAID[8],
            "answers": [{"text": text, "answer_start": SAID[8].index(text)}],
        }
        for n, text in answers.items()
    ]
    run("preprocess --task span_qa --tokenizer whitespace --trainpref", write_lines("text.jsonl", rows))
    run("train data-bin --task span_qa --encoder-embed-dim 32 --max-update 60 --disable-validation --save-interval 99")
    return f"predict {USER} --cascade --path checkpoints/checkpoint_last.pt"


def test_the_readers_words_become_times_scores_and_clips(cascade):
    (one,) = run(cascade, "8.wav --question 2.wav --clip answer.wav").rows()
    assert (one["question"], one["answer"], one["start"], one["end"]) == ("who eats grass", "the cow", 4, 6)
    np.testing.assert_allclose(soundfile.read("answer.wav")[0], tones(8)[64000:96000], atol=1e-4)

    lines = ["id;question;passage;start;end", "a;1.wav;4.wav|4.wav;1;3", "b;2.wav;4.wav|4.wav;;", "c;3.wav;8.wav;0;1"]
    Path("asked.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    result = run(cascade, "asked.csv --clip clips")
    half_right, unlabelled, unheard = result.rows()
    assert (half_right["answer"], half_right["frame_f1"], half_right["aos"]) == ("bee", pytest.approx(200 / 3), 50)
    assert (unlabelled["answer"], "frame_f1" in unlabelled) == ("the cow", False)
    assert (unheard["answer"], unheard["frame_f1"], "clip" in unheard) == ("", 0, False)
    assert "frame_f1 33.33 | aos 25.00 | questions 2" in result.err
    assert "1 questions have no answer" in result.err
    assert Listener.heard == [1, 8, 2, 3, 8]  # the shared passage is transcribed once

    options = {"user_dir": PLUGIN, "cascade": True, "path": "checkpoints/checkpoint_last.pt", "cpu": True}
    assert lmkit.predict("asked.csv", clip="clips", **options) == result.rows()


def test_mistakes_are_refused_before_any_transcription(monkeypatch):
    monkeypatch.setattr(plugin.cascade, "_transcribe", None)
    soundfile.write("talk.wav", tones(1), 16000)
    cascade = f"predict {USER} --cascade talk.wav"
    assert "Add --question" in refusal(cascade)
    assert "Give a recording" in refusal(cascade, "--question 'Who is it?'")
    assert "Or add --cascade" in refusal("predict talk.wav --question talk.wav", USER)
    assert "lost.wav" in refusal(cascade, "--question lost.wav")
    assert "must be a span_qa model" in refusal(cascade, "--question talk.wav --path lost.pt")
    assert "--beam" in refusal(cascade, "--question talk.wav --beam 2")
    assert "overwrite the input" in refusal(cascade, "--question talk.wav --output talk.wav")
    with pytest.raises(lmkit.UserError, match="does not transcribe speech"):
        plugin.recognizer.Recognizer(tiny_encoder(), True, "fp32")


def test_help_names_the_pipeline_and_then_its_options():
    assert "--cascade" in run("predict --help", USER).out
    assert "--recognizer" in run("predict --cascade --help", USER).out


@pytest.mark.parametrize(("start", "end", "found"), [(0, 2, "ab"), (1, 4, "ab c"), (2, 5, "c"), (7, 8, "def")])
def test_a_part_of_a_word_counts_as_the_word(start, end, found):
    words = [Word(text, 0, 0) for text in ("ab", "c", "def")]
    assert [word.text for word in plugin.cascade.words_between(words, start, end)] == found.split()


@pytest.mark.shared
@pytest.mark.hub
@pytest.mark.parametrize(("model", "error"), [("facebook/wav2vec2-base-960h", 0.08), ("openai/whisper-tiny", 0.2)])
def test_recognised_words_are_where_a_forced_alignment_has_them(model, error):
    folder = SHARED / "data/speech/ljspeech"
    clip = json.loads((folder / "manifest.jsonl").read_text().splitlines()[1])
    recognizer = plugin.recognizer.Recognizer(f"hf:{model}", True, "fp32")
    words = recognizer.words(plugin.audio.read_recording([folder / clip["audio"]], recognizer.rate)[0])
    assert [word.text.lower().strip(".,") for word in words] == [word["word"] for word in clip["words"]]
    aligned = [(word["start"], word["end"]) for word in clip["words"]]
    assert np.abs(np.array([word[1:] for word in words]) - aligned).mean() < error
