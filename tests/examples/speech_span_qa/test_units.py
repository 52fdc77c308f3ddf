"""Times, audio, centroids and features."""

import os
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import soundfile
import torch
import transformers
from sklearn.cluster import KMeans

import lmkit
from support import SHARED, run
from support.speech import PLUGIN, TASK, tiny_encoder, tones
from support.tables import write_lines

plugin = lmkit.import_user_dir(PLUGIN)


@pytest.mark.parametrize(
    ("predicted", "golds", "scores"),
    [
        ((1, 3), [(2, 4)], (50, 33.3)),
        ((2, 3), [(1, 5)], (40, 25)),
        ((1, 2), [(2, 3)], (0, 0)),
        ((1, 2), [(5, 6), (0, 2), (1, 2)], (100, 100)),
    ],
)
def test_the_scores(predicted, golds, scores):
    assert plugin.timing.interval_scores(predicted, golds) == pytest.approx(scores, abs=0.05)


def test_times_on_the_edges_of_units_come_back_exactly():
    timing = plugin.timing
    assert [timing.unit_span(np.full(4, 5), each) for each in ((0.1, 0.3), (0, 0.01), (0.39, 0.45))] == [
        (1, 2),
        (0, 0),
        (3, 3),
    ]
    frames = np.random.default_rng(0).integers(1, 9, 60)
    for span in ((first, last) for first in range(60) for last in range(first, 60)):
        assert timing.unit_span(frames, timing.interval_of(frames, *span)) == span


@pytest.mark.parametrize(
    ("name", "rate", "gains"), [("a.wav", 8000, [1]), ("a.flac", 44100, [1, -1]), ("a.mp3", 48000, [1, 1])]
)
def test_any_format_rate_and_channels_give_the_same_wave(name, rate, gains):
    soundfile.write(name, tones(1.5, rate)[:, None] * gains, rate)
    wave, _ = plugin.audio.read_recording([Path(name)] * 2, 16000)
    assert len(wave) == 48000
    assert abs(np.corrcoef(wave[24000:], tones(1.5))[0, 1]) > 0.98


@pytest.mark.parametrize("how", ["npy", "joblib", "compressed", "pickle"])
def test_centroids_come_from_numpy_and_from_scikit_learn(how):
    fitted = KMeans(3, n_init=1, random_state=np.random.RandomState(0)).fit(np.random.default_rng(0).random((20, 4)))
    with Path("km").open("wb") as stream:
        if how == "npy":
            np.save(stream, fitted.cluster_centers_)
        elif how == "pickle":
            pickle.dump(fitted, stream)
        else:
            joblib.dump(fitted, stream, compress=3 * (how == "compressed"))
    np.testing.assert_allclose(plugin.centroids.read_centroids(Path("km")), fitted.cluster_centers_, rtol=1e-6)
    Path("km").write_bytes(Path("km").read_bytes()[:150])
    with pytest.raises(lmkit.UserError, match="km is damaged"):
        plugin.centroids.read_centroids(Path("km"))


def test_a_centroids_file_runs_no_code():
    class Eager:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    for content in (Eager(), np.array([Eager()], object)):
        joblib.dump(content, "km")
        with pytest.raises(lmkit.UserError, match="mkdir|other than numbers"):
            plugin.centroids.read_centroids(Path("km"))
    assert not Path("ran").exists()


@pytest.mark.shared
def test_the_authors_centroids():
    centroids = plugin.centroids.read_centroids(SHARED / "data/nmsqa/km_feat_layer_22")
    assert (centroids.shape, float(centroids[0, 0])) == ((128, 1024), pytest.approx(8.948, abs=1e-3))


@pytest.mark.parametrize("kind", ["hubert", "wav2vec2"])
@pytest.mark.parametrize("stable", [False, True])
def test_features_are_the_layers_hidden_states_however_they_are_chunked(kind, stable):
    source, wave = tiny_encoder(kind, stable), tones(4.7)
    normalised = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) if stable else wave
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(source)
        states = model(torch.from_numpy(normalised)[None], output_hidden_states=True).hidden_states
    for layer in range(4):
        (found,) = plugin.speech_encoder.SpeechEncoder(source, layer, 20).features(wave)
        np.testing.assert_allclose(found, states[layer][0], atol=1e-5)
    chunks = list(plugin.speech_encoder.SpeechEncoder(source, 0, 1).features(wave))
    assert (len(chunks), sum(map(len, chunks))) == (5, len(found))
    if stable:  # no norm spans the time, so each frame is exactly what it is in the whole
        np.testing.assert_allclose(np.concatenate(chunks), states[0][0], atol=1e-4)


@pytest.mark.shared
@pytest.mark.hub
def test_real_words_go_from_seconds_to_units_and_back():
    folder = SHARED / "data/speech/ljspeech"
    clips = [clip for _, clip in lmkit.read_json(lmkit.TextFile(folder / "manifest.jsonl"))][:3]
    passage = [str(folder / clip["audio"]) for clip in clips]
    rows = [
        {"question": passage[1], "passage": passage, "segment": number, "start": first["start"], "end": last["end"]}
        for number, clip in enumerate(clips)
        for first, last in zip(clip["words"], clip["words"][2:], strict=False)
    ]
    run("preprocess", TASK, "--encoder hf:facebook/wav2vec2-base-960h --trainpref", write_lines("a.jsonl", rows))
    task = plugin.task.SpeechSpanQATask.setup(plugin.task.SpeechSpanQAConfig(data="data-bin"))
    spans = {n: lmkit.Span(n, first, last, 0, 0) for n, (_, first, last) in enumerate(task.spans(lmkit.Split("train")))}
    assert 95 < task.evaluate(lmkit.Split("train"), spans)["frame_f1"] < 100
