"""Make a spoken question-answering data set from a SQuAD file, with a Piper voice and exact answer times.

It needs: pip install piper-tts onnx. Each sentence is spoken whole, and the answer's times come from the voice's
phoneme durations, so no pause or cut in the audio gives an answer away.
"""

import argparse
import difflib
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencex

import lmkit

_RECORD = ".synthesized-by-lmkit"  # this file marks a folder whose content the script may replace


class Voice:
    """A Piper text-to-speech voice. `name` is an .onnx file, or a voice of rhasspy/piper-voices on the hub."""

    def __init__(self, name: str) -> None:
        import piper

        if not Path(name).is_file():
            if name.count("-") != 2:
                raise lmkit.UserError(f"--voice {name} is no file. Name one, or a voice such as en_US-ljspeech-medium.")
            hub = lmkit.import_extra("huggingface_hub", "speech", "Downloading a voice")
            locale, speaker, quality = name.split("-")
            path = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
            name, _ = (hub.hf_hub_download("rhasspy/piper-voices", path + suffix) for suffix in ("", ".json"))
        self._piper = piper.PiperVoice.load(name, include_alignments=True)
        self.rate: int = self._piper.config.sample_rate

    def speak(self, text: str, places: Sequence[int] = ()) -> tuple[np.ndarray, list[float]]:
        """Return the spoken text's samples, and the second at which each character offset in `places` begins."""
        phonemes = self._phonemes(text)
        wave, samples = self._piper.phoneme_ids_to_audio(self._piper.phonemes_to_ids(phonemes), include_alignments=True)
        if samples is None:
            raise lmkit.UserError("This voice does not tell its phonemes' lengths. Run: pip install onnx")
        spoken = [self._piper.phonemes_to_ids(phonemes[: self._phonemes_before(text, at, phonemes)]) for at in places]
        times = [float(samples[: len(ids) - 1].sum()) / self.rate for ids in spoken]  # the last id ends the sentence
        return 0.9 * wave / max(float(np.abs(wave).max()), 1e-3), times

    def _phonemes(self, text: str) -> list[str]:
        return [phoneme for sentence in self._piper.phonemize(text) for phoneme in (" ", *sentence)][1:]

    def _phonemes_before(self, text: str, place: int, whole: list[str]) -> int:
        """Return how many of the text's phonemes, `whole`, come before the character offset `place`.

        A word sounds a little different at the end of a text, so the two parts are aligned with the whole.
        """
        before, after = self._phonemes(text[:place]), self._phonemes(text[place:])
        steps = difflib.SequenceMatcher(None, [*before, " ", *after], whole, autojunk=False).get_opcodes()
        _, first, _, start, end = next(step for step in steps if step[1] <= len(before) < step[2])
        return min(start + len(before) - first, end)


def paragraphs_of(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the paragraphs of a SQuAD file that have answerable questions, with only those questions."""
    try:
        for _, squad in lmkit.read_json(lmkit.TextFile(path)):
            for paragraph in (paragraph for article in squad["data"] for paragraph in article["paragraphs"]):
                answered = [question for question in paragraph["qas"] if question["answers"]]
                if answered:
                    yield {"context": paragraph["context"], "qas": answered}
    except (LookupError, TypeError) as error:
        raise lmkit.UserError(f"{path} is not in SQuAD's layout ({error!r}).") from None


def speak_paragraph(voice: Voice, paragraph: dict[str, Any], folder: Path, name: str) -> list[dict[str, Any]]:
    """Write an audio file for each sentence and each question of a paragraph, and return the manifest's rows."""
    soundfile, context = lmkit.import_extra("soundfile", "speech", "Writing audio"), paragraph["context"]
    spans = [
        list(dict.fromkeys((a["answer_start"], a["answer_start"] + len(a["text"])) for a in question["answers"]))
        for question in paragraph["qas"]
    ]
    places = sorted(set(itertools.chain(*itertools.chain(*spans))))
    segments: list[str] = []
    times: dict[int, float] = {}
    starts: list[int] = []
    end, elapsed = 0, 0.0
    for sentence in (each.strip() for each in sentencex.segment("en", context) if any(map(str.isalnum, each))):
        starts.append(context.index(sentence, end) if starts else 0)
        end = context.index(sentence, end) + len(sentence)
    for start, end in itertools.pairwise([*starts, len(context) + 1]):
        inside = [place for place in places if start <= place < end]
        wave, reached = voice.speak(context[start:end], [place - start for place in inside])
        segments.append(f"audio/{name}-{len(segments)}.flac")
        soundfile.write(folder / segments[-1], wave, voice.rate)
        times |= {place: round(elapsed + time, 3) for place, time in zip(inside, reached, strict=True)}
        elapsed += len(wave) / voice.rate
    rows = []
    for number, (question, answer_spans) in enumerate(zip(paragraph["qas"], spans, strict=True)):
        if answers := [[times[start], times[end]] for start, end in answer_spans if times[start] < times[end]]:
            audio = f"audio/{name}-q{number}.flac"
            soundfile.write(folder / audio, voice.speak(question["question"])[0], voice.rate)
            row = {"id": question["id"], "question": audio, "passage": segments, "answers": answers}
            rows.append(row | {"answer_text": question["answers"][0]["text"]})
        else:
            lmkit.warn(f"The answer of {question['id']} has no sound, so the question is left out.")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, help="a SQuAD 1.1 or 2.0 file; unanswerable questions are not spoken")
    parser.add_argument("folder", type=Path, help="the folder for audio/, train.jsonl and valid.jsonl")
    parser.add_argument("--voice", default="en_US-ljspeech-medium", help="a Piper voice's name, or its .onnx file")
    parser.add_argument("--paragraphs", type=int, help="speak only this many paragraphs, spread evenly over the file")
    parser.add_argument(
        "--max-characters", type=int, default=10_000, help="skip paragraphs with more characters than this"
    )
    parser.add_argument("--valid-every", type=int, default=5, help="put every N-th paragraph into valid.jsonl")
    options = parser.parse_args()
    if options.valid_every < 1:
        parser.error("--valid-every must be at least 1")
    paragraphs = [each for each in paragraphs_of(options.squad) if len(each["context"]) <= options.max_characters]
    if options.paragraphs is not None:
        step = max(len(paragraphs) // max(options.paragraphs, 1), 1)
        paragraphs = paragraphs[::step][: options.paragraphs]
    outputs = [options.folder / name for name in ("audio", "train.jsonl", "valid.jsonl")]
    if options.squad.resolve() in [path.resolve() for path in outputs]:
        raise lmkit.UserError(f"Writing into {options.folder} would overwrite the input. Choose another folder.")
    if not (options.folder / _RECORD).exists() and (taken := [path for path in outputs if path.exists()]):
        raise lmkit.UserError(f"{taken[0]} is in the way, and this script did not record it. Choose another folder.")
    (options.folder / "audio").mkdir(parents=True, exist_ok=True)
    (options.folder / _RECORD).write_text("synthesize.py wrote audio/, train.jsonl and valid.jsonl.\n")
    voice = Voice(options.voice)
    with (
        (options.folder / "train.jsonl").open("w") as train,
        (options.folder / "valid.jsonl").open("w") as valid,
        lmkit.progress_bar("Speaking", len(paragraphs)) as advance,
    ):
        for number, paragraph in enumerate(paragraphs, 1):
            rows = speak_paragraph(voice, paragraph, options.folder, str(number))
            (train if number % options.valid_every else valid).writelines(json.dumps(row) + "\n" for row in rows)
            advance(1)
    print(f"Spoke {len(paragraphs):,} paragraphs into {options.folder}.")


if __name__ == "__main__":
    try:
        main()
    except lmkit.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
