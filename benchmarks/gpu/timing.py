"""The speed of whole updates of GPT-2 124M and BERT-base on one GPU, in lmkit and in transformers."""

import contextlib
import dataclasses
import gc
import importlib.util
import io
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import bert
from benchmarks.gpu import machine
from benchmarks.gpu.machine import DEVICE, DEVICE_FLAG, HAS_GPU
from benchmarks.gpu.parts import Finding, SkippedError
from benchmarks.gpu.plan import COMPILED, GPT2, PEER
from lmkit.cli import main

GPT2_SYMBOLS = 50_257


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes of the timed models and of their runs."""

    layers: int
    width: int
    heads: int
    batch: int  # sequences of an update
    gpt2_length: int
    bert_lengths: tuple[int, ...]  # each is a quarter of the samples
    warm_up: int  # updates that are not timed
    updates: int


FULL = Sizes(12, 768, 12, 64, 1024, bert.LENGTHS, warm_up=8, updates=20)
SMALL = Sizes(1, 32, 2, 4, 32, (32, 26, 16, 8), warm_up=1, updates=2)
SIZES = FULL if HAS_GPU else SMALL


def tokens_per_second(model: str, toolkit: str) -> Finding:
    """Time one model in one toolkit. The finding's value is the number of real tokens a second."""
    if toolkit == PEER and not importlib.util.find_spec("transformers"):
        raise SkippedError("transformers is not installed.")
    if toolkit == COMPILED and not HAS_GPU:
        raise SkippedError("--compile changes nothing on a CPU.")
    precision = "fp32"
    if HAS_GPU:
        precision = "bf16" if machine.has_bfloat16() else "fp16"
        machine.forget_compiled_graphs()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    remark = ""
    if toolkit == PEER:
        tokens, seconds = _time_transformers(model, precision)
    else:
        tokens, seconds, slowest = _time_lmkit(model, precision, toolkit == COMPILED)
        remark = f" The slowest update took {1000 * slowest:.1f} ms."  # which shows a late compilation
    text = f"{1000 * seconds / SIZES.updates:.1f} ms for {tokens / SIZES.updates:,.0f} tokens, in {precision}"
    if HAS_GPU:
        text += f" and {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    return Finding(f"{text}.{remark}", tokens / seconds)


class _TimedRows(io.StringIO):
    """A standard output that notes when each row of a training's log is printed."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[float, dict[str, Any]]] = []

    def write(self, text: str) -> int:
        if text.strip() and (row := json.loads(text))["split"] == "train":
            self.rows.append((time.perf_counter(), row))
        return len(text)


def _lmkit_flags(model: str) -> str:
    """Write a corpus of random ids that lasts for the whole run, and return the flags of the model and the data."""
    samples = SIZES.batch * (SIZES.warm_up + SIZES.updates + 4)
    if model == GPT2:
        lengths = np.full(samples, SIZES.gpt2_length)
        bert.write_megatron_corpus(Path(), "text", lengths, np.arange(1, samples + 1), GPT2_SYMBOLS)
        flags = "text --tokenizer vocab.txt --split 1,0,0 --task language_modeling --arch gpt2 --dropout 0"
        flags += f" --attention-dropout 0 --tokens-per-sample {SIZES.gpt2_length}"
    else:
        flags = bert.pairs_flags(Path(), SIZES.bert_lengths * (samples // 4))
    side = "decoder" if model == GPT2 else "encoder"
    numbers = {"layers": SIZES.layers, "embed-dim": SIZES.width, "attention-heads": SIZES.heads}
    numbers["ffn-embed-dim"] = 4 * SIZES.width
    return " ".join([flags, *(f"--{side}-{name} {number}" for name, number in numbers.items())])


def _time_lmkit(model: str, precision: str, compiled: bool) -> tuple[int, float, float]:
    """Return the tokens and the seconds of the timed updates, and the seconds of the slowest.

    The clock is read at each row of the log, for which lmkit has waited for the GPU.
    """
    flags = f"{_lmkit_flags(model)} --batch-size {SIZES.batch} --max-update {SIZES.warm_up + SIZES.updates}"
    flags += f" --lr 0.0001 --clip-norm 1 {DEVICE_FLAG} {machine.PRECISION_FLAGS[precision]} --distributed-world-size 1"
    flags += " --no-save --disable-validation --log-format json --log-interval 1"
    if compiled:
        flags += " --compile"
    output = _TimedRows()
    with contextlib.redirect_stdout(output):
        status = main(["train", *flags.split()])
    if status or len(output.rows) != SIZES.warm_up + SIZES.updates:
        raise AssertionError(f"lmkit-train ended with status {status}, after {len(output.rows)} updates.")
    times, rows = zip(*output.rows[SIZES.warm_up - 1 :], strict=True)
    return sum(row["ntokens"] for row in rows[1:]), times[-1] - times[0], float(np.diff(times).max())


def _transformers_gpt2() -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]], int]:
    """Return transformers' GPT-2, an update's micro-batches and their tokens. One batch's logits would not fit."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=GPT2_SYMBOLS,
        n_positions=SIZES.gpt2_length,
        n_embd=SIZES.width,
        n_layer=SIZES.layers,
        n_head=SIZES.heads,
        activation_function="gelu_pytorch_tanh",  # the default is the same function in eight operations
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    ids = torch.randint(GPT2_SYMBOLS, (SIZES.batch, SIZES.gpt2_length))
    rows = 16 if HAS_GPU and torch.cuda.get_device_properties(0).total_memory > 35 * 2**30 else 4
    batches = [{"input_ids": part, "labels": part} for part in ids.split(rows)]
    return transformers.GPT2LMHeadModel(config), batches, ids.numel()


def _transformers_bert() -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]], int]:
    """Return transformers' BERT with both heads, an update's padded batch in a list, and its real tokens."""
    import transformers

    config = transformers.BertConfig(
        hidden_size=SIZES.width,
        num_hidden_layers=SIZES.layers,
        num_attention_heads=SIZES.heads,
        intermediate_size=4 * SIZES.width,
    )
    lengths = torch.tensor(SIZES.bert_lengths * (SIZES.batch // 4))[:, None]
    places = torch.arange(max(SIZES.bert_lengths))
    is_real = places < lengths
    ids = torch.randint(5, bert.SYMBOLS, is_real.shape) * is_real
    batch = {
        "input_ids": ids,
        "attention_mask": is_real.long(),
        "token_type_ids": (places > lengths // 2).long(),
        "labels": torch.where(is_real & (torch.rand(ids.shape) < 0.15), ids, -100),
        "next_sentence_label": torch.randint(2, (SIZES.batch,)),
    }
    return transformers.BertForPreTraining(config), [batch], int(lengths.sum())


def _time_transformers(name: str, precision: str) -> tuple[int, float]:
    """Return the tokens and seconds of a bare loop with clipping and fused AdamW, on batches kept on the device."""
    torch.manual_seed(0)
    with DEVICE:
        model, batches, tokens = _transformers_gpt2() if name == GPT2 else _transformers_bert()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def update(count: int) -> float:
        """Make updates, and return the time at which the device has finished them."""
        for _ in range(count):
            for batch in batches:
                with torch.autocast(DEVICE.type, machine.DTYPES[precision], enabled=precision != "fp32"):
                    loss = model(**batch).loss / len(batches)
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if not math.isfinite(loss.item()):
            raise AssertionError("The loss of transformers is not finite.")
        return time.perf_counter()

    start = update(SIZES.warm_up)
    return tokens * SIZES.updates, update(SIZES.updates) - start
