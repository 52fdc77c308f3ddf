"""The `speech_span_qa` task."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import lmkit

from .clips import clip_paths, write_answer
from .extraction import UnitRecipe
from .preprocessing import SpeechDataConfig, preprocess_speech
from .store import FIRST_UNIT
from .timing import interval_of, interval_scores

_DEFAULTS = {
    "arch": "longformer_small",
    "criterion": "speech_span",
    "dataset.batch_size": 8,
    "task.tokens_per_sample": 4096,
}


@dataclass
class SpeechSpanQAConfig(lmkit.SupervisedConfig):
    doc_stride: int = lmkit.option(
        512,
        "the number of speech tokens by which neighbouring windows of a long passage overlap; at most half a window",
        min=0,
    )
    max_question_length: int = lmkit.option(
        1024, "cut questions to this many speech tokens, and at most to half of --tokens-per-sample", min=1
    )
    max_answer_length: int = lmkit.option(275, "the most speech tokens of a predicted answer", min=1)


@lmkit.register_task("speech_span_qa", dataclass=SpeechSpanQAConfig, defaults=_DEFAULTS)
class SpeechSpanQATask(lmkit.SpanQATask):
    """Predicts the start and end time of the answer to a spoken question, in a spoken passage."""

    preprocess_config = SpeechDataConfig
    goal, higher_is_better = ("frame_f1", True), ("frame_f1", "aos")
    pretrained_arch = "longformer"
    trailing = 1  # each stored passage ends with the end token
    default_epochs = 0
    fine_tuning_rate = 0.3

    @classmethod
    def preprocess(cls, cfg: SpeechDataConfig, make_tokenizer: lmkit.TokenizerFactory, out: lmkit.FolderWriter) -> None:
        preprocess_speech(cfg, out)

    def adopt(self, assets: Mapping[str, bytes], source: str, exactly: bool) -> None:
        """Refuse a model whose speech units were made in another way than those of the data."""
        if UnitRecipe.of(assets).contradicts(UnitRecipe.of(self.assets)):
            raise lmkit.UserError(
                f"{source} knows the units of other centroids or another layer than {self.cfg.data}. Preprocess "
                "with the --centroids of its data, which that folder has as centroids.npy."
            )

    def pretrained_ids(self, dictionary: lmkit.Dictionary) -> Sequence[int] | None:
        """Map each id of the speech vocabulary to the id in a text model's `dictionary` whose embedding it starts from.

        Speech tokens take the text ids from 5 on, in order, skipping special and unused ones. Returns None if the model
        was already trained on speech tokens.
        """
        if dictionary.symbols[: FIRST_UNIT + 2] == self.dictionary.symbols[: FIRST_UNIT + 2]:
            return None
        roles = {index: role for role, index in self.dictionary.specials.items()}
        ordinary = (
            index
            for index, symbol in enumerate(dictionary.symbols)
            if index >= FIRST_UNIT and index not in dictionary.specials.values() and not symbol.startswith("[unused")
        )
        ids = []
        for index in range(len(self.dictionary)):
            if index >= FIRST_UNIT and index not in roles:
                ids.append(next(ordinary, -1))
            else:
                ids.append(dictionary.specials.get(roles.get(index, ""), 0))
        if -1 in ids:
            raise lmkit.UserError(f"The model has {len(dictionary):,} symbols, too few to lend one to each unit.")
        return ids

    def answers(
        self, split: lmkit.Split, predictions: Mapping[int, lmkit.Span]
    ) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield two dicts for each question: the predicted start and end in seconds, and its gold answers and audio."""
        folder, passage_of = self.folder(split), self.spans(split)[:, 0]
        frames, records = folder.open(f"{split.name}.frames"), folder.open(f"{split.name}.answers")
        step = UnitRecipe.of(folder.assets()).frame_seconds
        for number, span in sorted(lmkit.best_spans(predictions).items()):
            record = json.loads(records.text(number))
            start, end = interval_of(frames[passage_of[number]], span.first, span.last, step)
            yield {"id": record["id"], "start": start, "end": end, "score": span.score}, record

    def results(self, split: lmkit.Split, predictions: Mapping[int, lmkit.Span]) -> list[dict[str, Any]]:
        """Return a dict for each question with gold answers: the predicted times, frame F1 and audio overlap score."""
        rows = []
        for found, record in self.answers(split, predictions):
            if record["answers"]:
                f1, aos = interval_scores((found["start"], found["end"]), record["answers"])
                rows.append(found | {"answers": record["answers"], "frame_f1": f1, "aos": aos})
        return rows

    def evaluate(self, split: lmkit.Split, predictions: Mapping[int, lmkit.Span]) -> Mapping[str, float]:
        if not (rows := self.results(split, predictions)):
            raise lmkit.UserError(f"The questions of {split.name} have no answers to score against. Use lmkit-predict.")
        return {name: float(np.mean([row[name] for row in rows])) for name in ("frame_f1", "aos")}

    def predict(self, predictor: lmkit.Predictor) -> Iterator[dict[str, Any]]:
        """Return each question's predicted times. With `--clip`, also write the answers as audio files."""
        answers = list(self.answers(*predictor.run()))
        if clip := predictor.options.clip:
            if not all(record["audio"] for _, record in answers):
                raise lmkit.UserError("This data came as units, so there is no audio to cut. Drop --clip.")
            paths = clip_paths(clip, [found["id"] for found, _ in answers])
            for (found, record), path in zip(answers, paths, strict=True):
                write_answer(path, list(map(Path, record["audio"])), found["start"], found["end"])
                found["clip"] = str(path)
        return (found for found, _ in answers)

    def describe(self, batch: lmkit.Batch, row: int) -> str:
        inputs, (first, last) = batch["net_input"], batch["target"][row].tolist()
        words = [self.dictionary[token] for token in inputs["src_tokens"][row, : inputs["src_lengths"][row]].tolist()]
        if not first:
            return " ".join(words) + "\nThis window has no answer."
        words[first] = f"⟦{words[first]}"
        words[last] += "⟧"
        return " ".join(words)
