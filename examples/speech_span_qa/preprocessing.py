"""Preprocessing for `speech_span_qa`, from manifests of audio files or from the unit files of DUAL's authors."""

import dataclasses
from pathlib import Path
from typing import Literal

import lmkit

from .audio import SUFFIXES
from .centroids import MAX_UNITS, read_centroids
from .dual_layout import DualSplit
from .extraction import Extractor, UnitRecipe
from .manifest import MOST_NAMED, Entry, ManifestReader, report_problems
from .speech_encoder import PRECISION_HELP, Precision
from .store import SpokenQuestion, unit_tokenizer, write_split

AUTHORS_ENCODER, AUTHORS_UNITS = "hf:facebook/hubert-large-ll60k", 128


@dataclasses.dataclass
class SpeechDataConfig(lmkit.TableConfig, lmkit.FilesConfig):
    """Input: --dual-dir, or manifests of audio as --trainpref, --validpref and --testpref"""

    dual_dir: str | None = lmkit.option(
        None,
        "instead of audio, read this folder of already tokenized speech, laid out as published with the spoken "
        "question answering model DUAL",
    )
    unit_folder: str | None = lmkit.option(
        None,
        "if the tokenized speech in --dual-dir has sub-folders from several speech encoders, read those whose "
        "names end with this text, such as hubert-128-22",
    )
    encoder: str | None = lmkit.option(
        None,
        "the speech model whose output is clustered into units: a HuBERT or wav2vec 2.0 folder, or hf:NAME "
        f"(default: {AUTHORS_ENCODER})",
    )
    layer: int | None = lmkit.option(
        None, "the layer of --encoder whose output is used (default: 22 if it has 24, otherwise the middle one)", min=0
    )
    centroids: str | None = lmkit.option(
        None,
        "the k-means centroids that turn the speech encoder's output into tokens, as a .npy or joblib file "
        "(default: fit them on the training audio)",
        aliases=("kmeans",),
    )
    units: int | None = lmkit.option(
        None,
        "the number of k-means clusters, and so of different speech tokens (default: 128)",
        min=2,
        max=MAX_UNITS,
    )
    kmeans_minutes: float = lmkit.option(
        30.0, "fit the k-means centroids on this many minutes of the training audio", min=0.01
    )
    chunk_seconds: float | None = lmkit.option(
        None, "give --encoder this many seconds of audio at a time (default: 20)", min=1, max=600
    )
    speech_precision: Precision = lmkit.option("fp32", PRECISION_HELP)
    bad_records: Literal["error", "skip"] = lmkit.option(
        "error",
        "what to do with questions whose audio, tokens or answer is missing or faulty: error stops, and skip leaves "
        "them out with a warning",
    )
    question: list[str] = lmkit.option(
        [], "for lmkit-predict: an audio file with a question about the input recording; the flag may be repeated"
    )
    clip: str | None = lmkit.option(
        None,
        "for lmkit-predict: cut the answer out of the recording into this audio file, or all answers into this folder",
    )


def preprocess_speech(cfg: SpeechDataConfig, out: lmkit.FolderWriter) -> None:
    """Write a data folder of spoken questions and passages as speech tokens, with the settings that made those."""
    files = lmkit.input_files(cfg, out.scratch)
    if bool(files) == bool(cfg.dual_dir):
        raise lmkit.UserError("Give either --dual-dir FOLDER, or a manifest of audio as --trainpref.")
    if (cfg.question or cfg.clip) and not out.for_predicting:
        raise lmkit.UserError("--question and --clip are for lmkit-predict. Drop them.")
    recipe = _recipe(cfg, out)
    if cfg.dual_dir:
        problems = lmkit.Findings(MOST_NAMED)
        splits = DualSplit.all_in(Path(cfg.dual_dir).expanduser(), cfg.unit_folder, cfg)
        units = _use_units(cfg, recipe, out, splits[0].units)
        counts = {s.name: write_split(out, s.name, s.questions(units, problems), recipe.frame_seconds) for s in splits}
        report_problems(problems, cfg.bad_records, counts)
    else:
        reader = ManifestReader(cfg)
        entries = {split: _entries(cfg, reader, split, group, out.for_predicting) for split, group in files.items()}
        report_problems(reader.problems, cfg.bad_records, {split: len(found) for split, found in entries.items()})
        _from_audio(cfg, recipe, out, entries)
    for name, content in recipe.assets().items():
        out.add_asset(name, content)


def _recipe(cfg: SpeechDataConfig, out: lmkit.FolderWriter) -> UnitRecipe:
    """Return the speech encoder, layer and centroids to tokenize audio with.

    Flags override what the model (when predicting) or the folder's existing splits have stored. A flag that contradicts
    the stored layer or centroids raises a `UserError`.
    """
    earlier = out.earlier_assets
    if not out.for_predicting and not cfg.overwrite and (out.path / "manifest.json").exists():
        earlier = lmkit.DataFolder(out.path).assets()
    before = UnitRecipe.of(earlier)
    centroids = read_centroids(Path(cfg.centroids).expanduser()) if cfg.centroids else None
    given = {"encoder": cfg.encoder, "layer": cfg.layer, "chunk_seconds": cfg.chunk_seconds, "centroids": centroids}
    recipe = dataclasses.replace(before, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    if recipe.contradicts(before):
        owner, hint = ("The model", "Drop them") if out.for_predicting else (out.path, "Add --overwrite")
        raise lmkit.UserError(f"{owner} has the units of other --centroids or another --layer. {hint}.")
    return recipe


def _use_units(cfg: SpeechDataConfig, recipe: UnitRecipe, out: lmkit.FolderWriter, default: int | None = None) -> int:
    """Give the data folder a vocabulary with one symbol for each k-means cluster of speech, and return their number."""
    known = None if recipe.centroids is None else len(recipe.centroids)
    if known and cfg.units not in (None, known):
        raise lmkit.UserError(f"--units is {cfg.units}, and there are {known} centroids. Drop the flag.")
    units = known or cfg.units or default or AUTHORS_UNITS
    out.use_tokenizer(unit_tokenizer(units))
    return units


def _entries(
    cfg: SpeechDataConfig, reader: ManifestReader, split: str, files: list[lmkit.TextFile], predicting: bool
) -> list[Entry]:
    """Return a split's spoken questions, read from the manifests in `files`."""
    if predicting:
        return reader.asked(files, cfg.question, answers="unused")
    if files[0].name.lower().endswith(SUFFIXES):
        raise lmkit.UserError(f"{files[0].name} is audio. List it in a manifest.")
    return reader.entries(files, answers="optional" if split.startswith("test") else "required")


def _from_audio(
    cfg: SpeechDataConfig, recipe: UnitRecipe, out: lmkit.FolderWriter, splits: dict[str, list[Entry]]
) -> None:
    """Turn all recordings into speech tokens and write the splits. Fits k-means first if `recipe` has no centroids."""
    if recipe.centroids is None and "train" not in splits:
        reason = "There is no --trainpref to fit centroids on"
        if out.for_predicting:
            reason = "The model's data came as units, so it does not know how they were made"
        raise lmkit.UserError(f"{reason}. Give --centroids, --encoder and --layer.")
    recipe.encoder = recipe.encoder or AUTHORS_ENCODER
    units, extractor = _use_units(cfg, recipe, out), Extractor(recipe, out.cache, cfg.speech_precision)
    recordings = {name: [r for each in split for r in (each.passage, each.question)] for name, split in splits.items()}
    if recipe.centroids is None:
        extractor.fit(list(dict.fromkeys(recordings["train"])), units, cfg.kmeans_minutes, cfg.seed)
    units_of = extractor.extract(list(dict.fromkeys(each for group in recordings.values() for each in group)))
    for split, entries in splits.items():
        questions = (
            SpokenQuestion(
                e.id, units_of(e.question).ids, units_of(e.passage), e.answers, list(map(str, e.passage.paths))
            )
            for e in entries
        )
        write_split(out, split, questions, recipe.frame_seconds)
