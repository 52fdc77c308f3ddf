"""The task `bert_pretraining`: masked language modelling on pairs of segments, and predicting how the two relate."""

from dataclasses import dataclass
from typing import Any

from lmkit.config import option
from lmkit.data.datasets.base import Batch
from lmkit.data.datasets.masking import Masker, MaskingConfig
from lmkit.data.datasets.sentence_pairs import BinaryHead, SentencePairs
from lmkit.data.randomness import keys
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.heads import Heads
from lmkit.registry import register_task
from lmkit.tasks.base import Split
from lmkit.tasks.common.corpus import CorpusConfig, CorpusTask
from lmkit.tasks.masked_lm import MaskingTask

_DEFAULTS = {"arch": "bert_overlap", "criterion": "bert_pretraining", "mask_whole_words": True, "mask_max_ngram": 3}


@dataclass
class BertPretrainingConfig(MaskingConfig, CorpusConfig):
    """The options of the task `bert_pretraining`."""

    binary_head: BinaryHead = option(
        "sop",
        "the objective beside masking: sop predicts whether the two segments are swapped, nsp whether the second is "
        "from another document, and none trains on single segments",
    )
    short_seq_prob: float = option(
        0.1, "the share of samples that get a random length below --tokens-per-sample", min=0, max=1
    )


@register_task("bert_pretraining", dataclass=BertPretrainingConfig, defaults=_DEFAULTS)
class BertPretrainingTask(MaskingTask, CorpusTask):
    """BERT's pretraining: predict the masked tokens of two segments, and whether the second follows the first.

    A batch has `src_tokens`, `src_segments` and `target`, each [samples, length], and `pair_target` [samples], which is
    1 if the second segment does not follow the first. The arguments are those of `Task`.
    """

    cfg: BertPretrainingConfig
    changes_each_epoch = True

    def __init__(self, cfg: BertPretrainingConfig, *rest: Any) -> None:
        super().__init__(cfg, *rest)
        self.heads = Heads(pair=cfg.binary_head != "none")

    def load_dataset(self, split: Split) -> SentencePairs:
        cfg, folder = self.cfg, self.folder(split)
        if cfg.tokens_per_sample < 5:
            raise UserError(f"--tokens-per-sample {cfg.tokens_per_sample} leaves no room for two segments. Raise it.")
        if split.combine and len(parts := folder.parts(split.name)) > 1:
            raise UserError(f"{folder.path} has {', '.join(parts)}. Blend their prefixes with --data-path.")
        file, masker = folder.open(split.name, len(self.dictionary)), Masker(cfg, self.tokenizer)
        key = int(keys(split.seed, split.epoch, split.source)[0])
        pairs = SentencePairs(
            file, self.dictionary, masker, cfg.binary_head, cfg.tokens_per_sample, cfg.short_seq_prob, key
        )
        self._report(pairs, f"{split.name} of {folder.path}")
        return pairs

    def _report(self, pairs: SentencePairs, name: str) -> None:
        """Raise a `UserError` if the split gives no usable samples, and print what is left out or cropped."""
        documents, lone, head = len(pairs.documents), pairs.lone_sentences, self.cfg.binary_head
        if not len(pairs):
            raise UserError(
                f"{name} gives no samples: {lone:,} of its {documents:,} documents have one sentence, and "
                f"--binary-head {head} needs two. Preprocess with --split-sentences, or use --binary-head none."
            )
        first_document, last_document = pairs.documents[:, 1].searchsorted(pairs.runs[[0, -1], 0], "right")
        if head == "nsp" and first_document == last_document:
            raise UserError(
                f"{name} has 1 usable document of {documents:,}, and --binary-head nsp needs two. "
                "Separate documents by blank lines, or use --binary-head sop."
            )
        if lone:
            notice(f"{name}: {lone:,} of {documents:,} documents have one sentence and are left out.")
        lengths = pairs.runs[:, 2]
        too_long = lengths[lengths > pairs.room]
        if len(too_long):
            notice(
                f"{name}: {len(too_long):,} of {len(pairs):,} samples have sentences that are too long. Each epoch "
                f"crops them anew, leaving out {(too_long - pairs.room).sum():,} of {lengths.sum():,} tokens. "
                "To keep more, raise --tokens-per-sample, and preprocess paragraphs with --split-sentences."
            )

    def fingerprint(self, split: str) -> dict[str, Any]:
        return super().fingerprint(split) | {
            name: getattr(self.cfg, name) for name in ("binary_head", "short_seq_prob")
        }

    def describe(self, batch: Batch, row: int) -> str:
        if "pair_target" not in batch:
            return super().describe(batch, row)
        wrong = "comes before A" if self.cfg.binary_head == "sop" else "is from another document"
        return f"{super().describe(batch, row)}\nB {wrong if batch['pair_target'][row] else 'follows A'}"
