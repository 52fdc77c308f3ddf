"""A plugin for fairseq that uses each kind of part. Real fairseq runs it too."""

import math
import os
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from fairseq import metrics, utils
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.data import (
    BaseWrapperDataset,
    IdDataset,
    NestedDictionaryDataset,
    NumelDataset,
    NumSamplesDataset,
    PrependTokenDataset,
    RightPadDataset,
    SortDataset,
    TokenBlockDataset,
    data_utils,
)
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.models import FairseqDecoder, FairseqLanguageModel, register_model, register_model_architecture
from fairseq.models.roberta import base_architecture
from fairseq.modules import FairseqDropout, LayerNorm
from fairseq.optim import LegacyFairseqOptimizer, register_optimizer
from fairseq.optim.lr_scheduler import LegacyFairseqLRScheduler, register_lr_scheduler
from fairseq.tasks import FairseqTask, register_task
from omegaconf import II, MISSING

MODES = ChoiceEnum(["eos", "complete"])


@dataclass
class NoisyConfig(FairseqDataclass):
    data: str = field(default=MISSING, metadata={"help": "the data"})
    cutting: MODES = field(default="eos")
    noise: float = field(default=0.2)
    seed: int = II("common.seed")


class Noisy(BaseWrapperDataset):
    def __init__(self, dataset, cfg):
        super().__init__(dataset)
        self.seed, self.noise, self.epoch = cfg.seed, cfg.noise, 1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        with data_utils.numpy_seed(self.seed, self.epoch, index):
            tokens = self.dataset[index]
            return tokens.masked_fill(torch.from_numpy(np.random.rand(len(tokens)) < self.noise), 3)


@register_task("denoise_words", dataclass=NoisyConfig)
class NoisyTask(FairseqTask):
    @classmethod
    def setup_task(cls, cfg, **kwargs):
        task = cls(cfg)
        task.dictionary = cls.load_dictionary(os.path.join(cfg.data, "dict.txt"))  # noqa: PTH118
        return task

    source_dictionary = target_dictionary = property(lambda self: self.dictionary)

    def load_dataset(self, split, **kwargs):
        lines = data_utils.load_indexed_dataset(f"{self.cfg.data}/{split}", self.dictionary)
        blocks = TokenBlockDataset(lines, lines.sizes, 24, pad=1, eos=2, break_mode=self.cfg.cutting)
        clean = PrependTokenDataset(blocks, self.dictionary.bos())
        inputs = {"src_tokens": RightPadDataset(Noisy(clean, self.cfg), 1), "src_lengths": NumelDataset(clean)}
        counts = {"nsentences": NumSamplesDataset(), "ntokens": NumelDataset(clean, reduce=True)}
        parts = {"id": IdDataset(), "net_input": inputs, "target": RightPadDataset(clean, 1), **counts}
        self.datasets[split] = SortDataset(NestedDictionaryDataset(parts, sizes=[clean.sizes]), [clean.sizes])


class Decoder(FairseqDecoder):
    def __init__(self, args, dictionary):
        super().__init__(dictionary)
        self.embed = torch.nn.Embedding(len(dictionary), args.hidden, dictionary.pad())
        self.rnn = torch.nn.GRU(args.hidden, args.hidden, batch_first=True)
        self.norm = LayerNorm(args.hidden) if args.normalise else torch.nn.Identity()
        self.dropout, self.out = FairseqDropout(args.dropout), torch.nn.Linear(args.hidden, len(dictionary))

    def extract_features(self, tokens, **kwargs):
        return self.norm(self.dropout(self.rnn(self.embed(tokens))[0])), {}

    def output_layer(self, features):
        return self.out(features)


@register_model("gru")
class Gru(FairseqLanguageModel):
    @staticmethod
    def add_args(parser):
        parser.add_argument("--hidden", type=int)
        parser.add_argument("--dropout", type=float)
        parser.add_argument("--skip-norm", action="store_false", dest="normalise")

    @classmethod
    def build_model(cls, args, task):
        return cls(Decoder(args, task.target_dictionary))


@register_model_architecture("gru", "gru_tiny")
def gru_tiny(args):
    args.hidden = getattr(args, "hidden", 12)
    args.dropout = getattr(args, "dropout", 0.0)
    args.normalise = getattr(args, "normalise", True)


@register_model_architecture("roberta", "roberta_tiny")
def roberta_tiny(args):
    args.encoder_layers, args.encoder_embed_dim, args.encoder_attention_heads = 1, 16, 2
    args.encoder_ffn_embed_dim, args.dropout, args.attention_dropout, args.max_positions = 16, 0.0, 0.0, 128
    base_architecture(args)


@register_criterion("smoothed")
class Smoothed(FairseqCriterion):
    def __init__(self, task, smoothing):
        super().__init__(task)
        self.smoothing = smoothing

    @staticmethod
    def add_args(parser):
        parser.add_argument("--smoothing", type=float, default=0.1)

    def forward(self, model, sample, reduce=True):
        output, target = model(**sample["net_input"]), sample["target"]
        log_probs, scored = model.get_normalized_probs(output, log_probs=True), target != self.padding_idx
        loss = F.cross_entropy(log_probs[scored], target[scored], reduction="sum", label_smoothing=self.smoothing)
        size, right = int(scored.sum()), utils.item((log_probs.argmax(-1) == target)[scored].sum())
        return loss, size, {"loss": loss.data, "sample_size": size, "ntokens": size, "nsentences": 1, "right": right}

    @staticmethod
    def reduce_metrics(logging_outputs):
        loss, size, right = (sum(log[key] for log in logging_outputs) for key in ("loss", "sample_size", "right"))
        metrics.log_scalar("loss", loss / size / math.log(2), size, round=5)
        metrics.log_scalar("_right", right)
        metrics.log_scalar("_size", size)
        metrics.log_derived("share", lambda meters: meters["_right"].sum / meters["_size"].sum)


@register_optimizer("heavy_ball")
class HeavyBall(LegacyFairseqOptimizer):
    def __init__(self, args, params):
        super().__init__(args)
        self._optimizer = torch.optim.SGD(params, lr=args.lr[0], momentum=args.momentum)

    @staticmethod
    def add_args(parser):
        parser.add_argument("--momentum", type=float, default=0.5)


@register_lr_scheduler("harmonic")
class Harmonic(LegacyFairseqLRScheduler):
    def step_update(self, num_updates):
        self.optimizer.set_lr(self.args.lr[0] / (1 + num_updates))
        return self.optimizer.get_lr()
