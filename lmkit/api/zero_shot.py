"""The work of `lmkit-validate` and `lmkit-predict` under `--zero-shot`.

The model is built with its own task, as `lmkit.load` builds it, and gets the examples as texts.
"""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkit.config import option
from lmkit.config.fields import flag_of, options_of
from lmkit.config.resolve import Resolved
from lmkit.config.settings import Setting
from lmkit.data.storage.folder import DICTIONARY, DataFolder
from lmkit.data.storage.folder_writer import write_folder
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.registry import TASKS

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint
    from lmkit.distributed.group import Group

# The options of the task, the criterion and the data set that apply. The others concern a ranking head or training.
_HONOURED = {
    *("data", "tokens_per_sample", "valid_subset", "ignore_unused_valid_subsets"),
    *("batch_size", "batch_size_valid", "max_tokens", "max_tokens_valid"),
}


@dataclasses.dataclass
class ZeroShotConfig:
    """Options for scoring multiple-choice data with a language model that has not been fine-tuned for it."""

    zero_shot: bool = option(
        False, "with --task sentence_ranking: take the choice that the language model finds likeliest after the text"
    )
    choice_prefix: str | None = option(
        None, "with --zero-shot: what to put before each choice (default: a space, as lm-evaluation-harness does)"
    )

    def __post_init__(self) -> None:
        if self.choice_prefix is not None and not self.zero_shot:
            raise UserError("--choice-prefix applies only with --zero-shot. Add that, or drop the flag.")


class ZeroShot:
    """A language model on this rank's device, ready to score the data of `sentence_ranking`.

    Args:
        checkpoint: The model.
        resolved: The command's options, with a `ZeroShotConfig` as the section "choices".
        user: The settings that the user has given.
        group: The ranks that share the work.
    """

    def __init__(self, checkpoint: "Checkpoint", resolved: Resolved, user: Sequence[Setting], group: "Group") -> None:
        from lmkit.distributed.device import Device
        from lmkit.inference.handle import Handle
        from lmkit.inference.scoring import Scorer
        from lmkit.inference.zero_shot import ZeroShotRanker
        from lmkit.interop.fairseq.reading import as_native
        from lmkit.modules.deferred import materialize
        from lmkit.training.loaded import LoadedModel, without_unknown_criterion

        self._cfg, self._group, self._updates = resolved.config(), group, checkpoint.updates
        self._sections = resolved.sections
        _check_options(resolved)
        checkpoint.model = {name: materialize(weight) for name, weight in checkpoint.model.items()}
        checkpoint = without_unknown_criterion(as_native(checkpoint, None, "--zero-shot"))
        loaded = LoadedModel.of(checkpoint, _model_settings(resolved, user))
        self._handle = Handle(loaded.cfg, loaded.task, loaded.model.to(Device.choose(loaded.cfg.common).place))

        def given(section: str, *names: str) -> int | None:  # the batches of the model's training say nothing here
            values = (
                getattr(resolved.sections[section], name) for name in names if f"{section}.{name}" in resolved.given
            )
            return next(values, None)

        scorer = Scorer(
            self._handle,
            given("dataset", "batch_size_valid", "batch_size"),
            given("dataset", "max_tokens_valid", "max_tokens"),
            given("task", "tokens_per_sample"),
        )
        prefix = resolved.sections["choices"].choice_prefix
        self._ranker = ZeroShotRanker(scorer, " " if prefix is None else prefix, group)

    def validate(self) -> list[dict[str, Any]]:
        """Score each split of `--valid-subset`, and log and return a row of metrics for each."""
        from lmkit.tasks.sentence_ranking.texts import Questions, warn_of_unfit_texts
        from lmkit.training.log import Log

        options = self._cfg.dataset
        if self._cfg.task.is_fairseqs:
            raise UserError(
                f"{self._cfg.task.data} has fairseq's layout, and --zero-shot needs the texts. Give the raw table to "
                "lmkit-preprocess --task sentence_ranking."
            )
        folder = TASKS[self._cfg.names["task"]].target.open_folders(self._cfg.task)[0]
        names = [name.strip() for name in options.valid_subset.split(",") if name.strip()]
        if not names:
            raise UserError("--valid-subset names no split.")
        splits = {name: Questions(folder, name, self._handle.dictionary) for name in names}
        unused = [part for name in splits for part in folder.parts(name) if part not in splits]
        if unused and not options.ignore_unused_valid_subsets:
            notice(f"{', '.join(unused)} will not be scored. See --valid-subset.")
        rows = []
        with Log(self._cfg, is_first=self._group.is_first) as log:
            for name, questions in splits.items():
                warn_of_unfit_texts(questions, name)
                rows.append({"split": name, "num_updates": self._updates} | self._ranker.metrics(name, questions))
                log.write(rows[-1])
        return rows

    def predict(self, source: str, subset: str) -> Iterator[dict[str, Any]]:
        """Yield the predictions for a raw file, or for the split `subset` of a data folder, on the first rank.

        The other ranks do their share at once, and get nothing.
        """
        from lmkit.inference.predictor import refuse_shared_pipe

        refuse_shared_pipe(source, self._group)
        rows = self._predictions(source, subset)
        if not self._group.is_first:
            for _ in rows:
                pass
        return rows

    def _predictions(self, source: str, subset: str) -> Iterator[dict[str, Any]]:
        from lmkit.tasks.sentence_ranking.texts import Questions, warn_of_unfit_texts

        name = source
        with tempfile.TemporaryDirectory() as scratch:
            if not Path(source, DICTIONARY).expanduser().exists():
                reading = dataclasses.replace(self._sections["preprocess"], testpref=[source])
                source, subset = str(Path(scratch, "data")), "test"
                with write_folder(Path(source), {}) as out:
                    out.for_predicting = True
                    task = TASKS[self._cfg.names["task"]].target
                    task.preprocess(reading, lambda corpus: self._handle.task.tokenizer, out)
            questions = Questions(DataFolder(source), subset, self._handle.dictionary)
            warn_of_unfit_texts(questions, name)
            yield from self._ranker.predictions(questions)


def _check_options(resolved: Resolved) -> None:
    """Refuse the options that `--zero-shot` cannot honour."""
    from lmkit.tasks.sentence_ranking.task import SentenceRankingTask

    if not issubclass(TASKS[resolved.names["task"]].target, SentenceRankingTask):
        raise UserError("--zero-shot scores the choices of multiple-choice data. Add --task sentence_ranking.")
    if resolved.sections["distributed_training"].is_sharded:
        raise UserError("Under --zero-shot, each rank holds the whole model. Drop --ddp-backend.")
    for section, _, name in sorted(key.partition(".") for key in resolved.given):
        if section in ("task", "criterion", "dataset") and name not in {*_HONOURED, "_name"}:
            raise UserError(f"{flag_of(name)} has no effect with --zero-shot. Drop it.")


def _model_settings(resolved: Resolved, user: Sequence[Setting]) -> list[Setting]:
    """Return those of the user's settings that concern the model and its device."""
    sections = [name for name in ("common", "model", "model_transform") if name in resolved.sections]
    configs: list[type] = [type(resolved.sections[name]) for name in sections]
    names = {name for config in configs for field in options_of(config).values() for name in field.names}
    return [each for each in user if each.section in sections or (not each.section and each.name in names)]
