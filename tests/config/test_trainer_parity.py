"""One file of `TrainingArguments`, the same weights and the same batches: lmkit against transformers' Trainer."""

import json
import random
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.config.resolve import TRAINING, resolve
from lmkit.registry import LR_SCHEDULERS
from lmkit.training.updater import Updater
from support import make_data
from support.configs import translated
from support.huggingface import WORDS, save_model, save_tokenizer, transformers

pytest.importorskip("accelerate")

UPDATES = 20
COMMON = {"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "output_dir": "out"}
BERT = ("bert", "MaskedLM", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0})
GPT2 = ("gpt2", "CausalLM", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})
LLAMA = ("llama", "CausalLM", {})
# The data has 37 or 39 samples, so an epoch ends with a short batch, and often with a short update.
CASES = {
    "defaults": (BERT, {"num_train_epochs": 4}),
    "linear": (BERT, {"learning_rate": 1e-2, "max_steps": 20, "warmup_steps": 4, "weight_decay": 0.5}),
    "accumulation": (
        LLAMA,
        {"learning_rate": 1e-2, "num_train_epochs": 5, "per_device_train_batch_size": 4, "weight_decay": 0.5}
        | {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine", "warmup_steps": 0.12, "max_grad_norm": 0.3},
    ),
    "part of an epoch": (
        GPT2,
        {"learning_rate": 1e-2, "num_train_epochs": 2.8, "per_device_train_batch_size": 5, "dataloader_drop_last": True}
        | {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 5, "max_grad_norm": 0, "adam_beta1": 0.8}
        | {"adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.5},
    ),
}


def compare(model, arguments, monkeypatch):
    """Returns (rate, loss, gradient norm) of each update, from lmkit and from the Trainer."""
    model_type, kind, no_dropout = model
    reference = save_model("model", model_type, kind, **no_dropout)
    save_tokenizer("model", mask_token="<mask>")
    rng = random.Random(0)
    text = "".join(" ".join(rng.choices(WORDS[5:11], k=15)) + "\n" for _ in range(37))
    make_data("data", text, flags="--tokenizer model")
    Path("args.json").write_text(json.dumps(COMMON | arguments))

    batches, rates, update = [], [], Updater.update

    def recording(self, micro_batches, filler, rate, *rest):
        batches.extend(each.batch for each in micro_batches)
        rates.append(rate)
        return update(self, micro_batches, filler, rate, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", recording)
        rows = lmkit.train("data", config="args.json", finetune_from_model="model", tokens_per_sample=16).metrics
    ours = [(rate, row["loss_nats"], row["gnorm"]) for rate, row in zip(rates, rows, strict=True)]

    def replay(samples):
        """The Trainer decides how many samples each batch has, and gets lmkit's batch in their place."""
        batch = batches.pop(0) if batches else first
        tokens, lengths = (torch.as_tensor(batch["net_input"][name]) for name in ("src_tokens", "src_lengths"))
        assert batch is first or len(tokens) == len(samples)
        labels = torch.as_tensor(batch["target"]).long()
        labels = labels.where(labels != lmkit.IGNORE, -100)
        mask = torch.arange(tokens.size(1)) < lengths[:, None]
        if kind == "CausalLM":  # transformers shifts the labels itself
            pad = torch.nn.functional.pad
            tokens, mask, labels = pad(tokens, (0, 1)), pad(mask, (0, 1)), pad(labels, (1, 0), value=-100)
        return {"input_ids": tokens.long(), "attention_mask": mask.long(), "labels": labels}

    first, applied = batches[0], []
    count = len(lmkit.DataFolder("data").open("train")) * 16  # tokens
    samples = range(-(-count // (16 if kind == "CausalLM" else 15)))
    (parsed,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_json_file("args.json")

    class RateRecorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **rest):
            applied.append(optimizer.param_groups[0]["lr"])

    trainer = transformers.Trainer(reference, parsed, replay, list(samples), callbacks=[RateRecorder()])
    trainer.train()
    logs = [row for row in trainer.state.log_history if "loss" in row]
    return ours, [(rate, row["loss"], row["grad_norm"]) for rate, row in zip(applied, logs, strict=True)]


@pytest.mark.parametrize("case", CASES)
def test_the_rates_and_the_losses_are_the_trainers(case, monkeypatch):
    ours, theirs = compare(*CASES[case], monkeypatch)
    assert len(ours) == len(theirs) == UPDATES
    (our_rates, our_losses, _), (their_rates, their_losses, _) = zip(*ours, strict=True), zip(*theirs, strict=True)
    assert our_rates == pytest.approx(their_rates, rel=1e-12)
    assert our_losses == pytest.approx(their_losses, abs=1e-4)


@pytest.mark.parametrize("warmup", [0, 7, 0.11])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine", {"num_cycles": 0.5}),
        ("cosine_with_restarts", {}),
        ("cosine_with_restarts", {"num_cycles": 4}),
        ("cosine_with_min_lr", {"min_lr": 2e-4}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("polynomial", {}),
        ("polynomial", {"power": 2.5, "lr_end": 1e-4}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 3}),
    ],
)
def test_each_schedule_gives_transformers_rates(kind, arguments, warmup):
    total, peak = 30, 1e-3
    file = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": arguments, "warmup_steps": warmup, "learning_rate": peak}
    cfg = resolve(TRAINING, translated(file, "--task masked_lm")).config()
    ours = LR_SCHEDULERS[cfg.names["lr_scheduler"]].target(cfg.lr_scheduler, cfg.optimization.lr, total)

    steps = transformers.TrainingArguments.get_warmup_steps(type("Arguments", (), file), total)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    (factor,) = transformers.get_scheduler(kind, optimizer, steps, total, arguments).lr_lambdas
    assert [ours.rate(n, 1) for n in range(total)] == pytest.approx([peak * factor(n) for n in range(total)], rel=1e-9)
