"""`--config` with a file of Hugging Face's `TrainingArguments`, and with the layouts around them."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.config.fairseq_options import FAIRSEQ_DEFAULTS
from lmkit.config.fields import options_of
from lmkit.config.layouts import keys, registration
from lmkit.config.resolve import TRAINING
from support import ROOT, make_data, prose, refusal, run, same_weights, saved
from support.configs import notices, options, printed_flags, suggested_command, translated, write_config
from support.huggingface import save_model, save_tokenizer, transformers

SMALL = "--task masked_lm --encoder-layers 1 --encoder-embed-dim 16 --tokens-per-sample 16 --log-format json"
# Keys that transformers 4 had and 5 has dropped, with values that 4's `to_json_string` wrote.
OF_VERSION_4 = {
    "overwrite_output_dir": False, "per_gpu_train_batch_size": None, "per_gpu_eval_batch_size": None,
    "evaluation_strategy": None, "evaluate_during_training": False, "warmup_ratio": 0.0, "logging_dir": "out/runs",
    "save_safetensors": True, "no_cuda": False, "use_mps_device": False, "jit_mode_eval": False, "use_ipex": False,
    "fp16_opt_level": "O1", "fp16_backend": "auto", "half_precision_backend": "auto", "xpu_backend": None,
    "tpu_num_cores": None, "tpu_metrics_debug": False, "past_index": -1, "sharded_ddp": [], "fsdp": [],
    "fsdp_min_num_params": 0, "fsdp_transformer_layer_cls_to_wrap": None, "tp_size": 0, "adafactor": False,
    "fsdp_config": {"min_num_params": 0, "xla": False}, "group_by_length": False, "mp_parameters": "",
    "use_legacy_prediction_loop": False, "include_inputs_for_metrics": False, "push_to_hub_model_id": None,
    "push_to_hub_organization": None, "push_to_hub_token": "<PUSH_TO_HUB_TOKEN>", "torchdynamo": None,
    "ray_scope": "last", "dispatch_batches": None, "split_batches": None, "include_tokens_per_second": False,
    "model_parallel": False, "_n_gpu": 0,
}  # fmt: skip


def has(found, **wanted):
    assert {name: found[name] for name in wanted} == wanted


def test_what_a_file_leaves_out_has_hugging_faces_default():
    theirs = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    has(
        options({"output_dir": "out"}, "--task translation"),  # whose own defaults are Muon and label smoothing
        optimizer="adamw",
        lr_scheduler="polynomial_decay",
        warmup_updates=0,
        disable_validation=True,
        bf16=False,
        lr=[theirs["learning_rate"]],
        adam_betas=[theirs["adam_beta1"], theirs["adam_beta2"]],
        adam_eps=theirs["adam_epsilon"],
        weight_decay=theirs["weight_decay"],
        clip_norm=theirs["max_grad_norm"],
        label_smoothing=theirs["label_smoothing_factor"],
        batch_size=theirs["per_device_train_batch_size"],
        max_epoch=theirs["num_train_epochs"],
        seed=theirs["seed"],
        log_interval=theirs["logging_steps"],
        save_interval_updates=theirs["save_steps"],
    )


def test_a_dump_with_every_key_means_what_its_few_changes_mean():
    changes = {"output_dir": "out", "learning_rate": 3e-4, "eval_strategy": "steps", "use_cpu": True}
    changes |= {"disable_tqdm": False}
    dump = json.loads(transformers.Seq2SeqTrainingArguments(**changes).to_json_string())
    assert len(dump) > 100
    assert (dump | OF_VERSION_4).keys() <= keys.ALL_KEYS
    plain = options(changes) | {"batch_size_valid": 8}
    assert options(dump) == options(dump | OF_VERSION_4) == plain


def test_no_key_goes_unmentioned():
    """Each of these keys changes the printed flags, or is named in a notice or an error."""
    values = dict.fromkeys(keys.ALL_KEYS, "1") | {"seed": 7, "eval_steps": 7, "gradient_accumulation_steps": 7}
    values |= {"adam_beta1": 0.5, "adam_beta2": 0.5, "max_grad_norm": 7}
    del values["do_train"], values["ignore_pad_token_for_loss"]  # lmkit does what they ask for when true
    before = [(each.key, str(each.value)) for each in translated({"do_train": True}, "--task masked_lm")]
    unmentioned = []
    for key, value in values.items():
        content = {"do_train": True, key: value}
        try:
            after = [(each.key, str(each.value)) for each in translated(content, "--task masked_lm")]
        except lmkit.UserError as error:
            assert key in str(error)
            continue
        if after == before and not re.search(rf"\b{key}\b.* nothing here", notices(content)):
            unmentioned.append(key)
    assert unmentioned == []


def test_no_key_that_marks_such_a_file_is_an_option_of_lmkit():
    configs = [*TRAINING.sections.values()]
    for choices in TRAINING.components.values():
        configs += [choices[name].options() for name in choices.names() if choices.is_built_in(name)]
    names = {name for config in configs for option in options_of(config).values() for name in option.names}
    assert keys.ALL_KEYS - names - FAIRSEQ_DEFAULTS.keys() == keys.OWN_KEYS


def test_a_file_of_lmkits_own_keeps_lmkits_defaults():
    has(options("seed: 3\nweight_decay: 0.1\nfp16: true\n"), lr_scheduler="wsd", adam_betas=[0.7, 0.99], max_epoch=0)


def test_a_plugins_option_keeps_its_meaning():
    Path("own_steps.py").write_text(
        "import dataclasses, lmkit\n"
        "@dataclasses.dataclass\n"
        "class Config(lmkit.MaskedLMConfig):\n"
        "    max_steps: int = 1\n"
        "lmkit.register_task('own_steps', dataclass=Config)(type('Task', (lmkit.MaskedLMTask,), {}))\n"
    )
    own = "user_dir: own_steps.py\ntask: own_steps\nmax_steps: 9\n"
    try:
        has(options(own, ""), max_steps=9, max_update=0, lr_scheduler="wsd")
        has(options(own + "learning_rate: 0.1\n", ""), max_steps=9, max_update=0, lr=[0.1])
    finally:
        TRAINING.components["task"].discard("own_steps")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("learning_rate: 1e-4\nevaluation_strategy: no", {"lr": [1e-4], "disable_validation": True}),
        ("eval_strategy: 'no'\nsave_strategy: false", {"disable_validation": True, "save_interval_updates": 0}),
        ("per_gpu_train_batch_size: 2\nper_device_train_batch_size: 8", {"batch_size": 2}),
        ("evaluate_during_training: True\nlogging_steps: 7", {"validate_interval_updates": 7, "validate_interval": 0}),
        ("do_eval: yes", {"disable_validation": False, "validate_interval": 0}),
        ("max_steps: 1e3\nnum_train_epochs: 2", {"max_update": 1000, "max_epoch": 0}),
        ("max_steps: -1\nnum_train_epochs: 2.0", {"max_update": 0, "max_epoch": 2}),
        ("max_grad_norm: null", {"clip_norm": 0}),
        ("warmup_steps: 0\nwarmup_ratio: 0.1", {"warmup_ratio": 0.1}),
        ("warmup_steps: 5\nwarmup_ratio: 0.1", {"warmup_updates": 5, "warmup_ratio": None}),
        ("lr_scheduler_type: polynomial\nlr_scheduler_kwargs: '{\"power\": 2}'", {"power": 2}),
        ("save_strategy: epoch\nsave_total_limit: 2", {"keep_last_epochs": 2, "no_epoch_checkpoints": False}),
        ("eval_strategy: epoch\nmetric_for_best_model: eval_f1", {"maximize_best_checkpoint_metric": True}),
        ("output_dir: o\nreport_to: [tensorboard]", {"tensorboard_logdir": "o/runs"}),
        ("fsdp: full_shard auto_wrap\nddp_backend: gloo", {"ddp_backend": "fully_sharded"}),
        ("gradient_checkpointing: true\nno_cuda: true", {"checkpoint_activations": True, "cpu": True}),
        ("model_name_or_path: org/bert\nmodel_revision: v2", {"finetune_from_model": "hf:org/bert@v2"}),
        ("model_type: bert", {"model": "bert_base"}),
        ("output_dir: o\nmax_update: 7\nmodel: {encoder_layers: 3}", {"max_epoch": 0, "encoder_layers": 3}),
    ],
)
def test_the_keys_as_people_write_them(text, wanted):
    has(options(text), **wanted)


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ("learning_rate: 0.1", "--lr 0.2", {"lr": [0.2]}),
        ("num_train_epochs: 1.5", "--max-update 900", {"max_update": 900, "max_epoch": 0, "last_epoch_fraction": 1}),
        ("max_steps: 5", "--max-epoch 2", {"max_update": 0, "max_epoch": 2}),
        ("do_train: true\nfp16: true", "--bf16", {"fp16": False, "bf16": True}),
        ("do_train: true", "--max-tokens 99 --patience 2", {"batch_size": None, "disable_validation": False}),
        ("warmup_steps: 0.1", "--warmup-updates 3", {"warmup_updates": 3, "warmup_ratio": None}),
        ("warmup_steps: 0.1\nlr_scheduler_type: cosine", "--lr-scheduler wsd", {"warmup_fraction": 0.1}),
        ("lr_scheduler_type: greedy\noptim: sgd", "--lr-scheduler fixed --optimizer muon", {"optimizer": "muon"}),
        ("output_dir: o\nreport_to: tensorboard", "--save-dir p", {"tensorboard_logdir": "p/runs"}),
    ],
)
def test_flags_win(text, flags, wanted):
    has(options(text, f"--task masked_lm {flags}"), **wanted)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optim: adafactor", "optim is not supported. lmkit has AdamW and Muon."),
        ("deepspeed: ds.json", "deepspeed is not supported. In place of ZeRO"),
        ("neftune_noise_alpha: 5", "neftune_noise_alpha is not supported."),
        ("lr_scheduler_type: greedy", "lr_scheduler_type is not supported. lmkit has no schedule that equals"),
        ("lr_scheduler_kwargs: {power: 2}", "lr_scheduler_kwargs is not supported. In lmkit, linear takes no"),
        ("accelerator_config: {split_batches: true}", "accelerator_config.split_batches is not supported."),
        ("resume_from_checkpoint: out/checkpoint-5", "resume_from_checkpoint is not supported."),
        ("label_smoothing_factor: 0.1", "label_smoothing_factor is not supported by --criterion masked_lm."),
        ("eval_strategy: often", "eval_strategy is not supported. It is 'often'"),
        ("learning_rate: 1,5e-4", "learning_rate is"),
        ("per_device_train_batch_size: 0", "per_device_train_batch_size is '0', but must be at least 1."),
        ("lerning_rate: 1", "lerning_rate is not an option. Did you mean learning_rate?"),
        ('train_file: "a\\0"', "train_file has a NUL character."),
        ("save_dir: p", "save_dir sets the same option as output_dir."),
    ],
)
def test_a_refusal_names_the_key_and_its_line(data, line, message):
    assert f"args.yaml, line 2: {message}" in refusal(
        "train", data, SMALL, "--config", write_config(f"output_dir: o\n{line}")
    )


def test_label_smoothing_chooses_its_criterion():
    found = options({"label_smoothing_factor": 0.1}, "--task language_modeling")
    has(found, criterion="label_smoothed_cross_entropy", label_smoothing=0.1)


def test_the_printed_flags_python_and_a_resumed_run_all_train_the_same(data):
    content = {"per_device_train_batch_size": 5, "dataloader_drop_last": True, "learning_rate": 0.01, "no_cuda": True}
    content |= {"num_train_epochs": 1.5, "warmup_ratio": 0.2, "lr_scheduler_type": "cosine", "output_dir": "a b"}
    content |= {"eval_strategy": "steps", "eval_steps": 0.4, "logging_steps": 0.3, "save_steps": 0.5, "run_name": "x"}
    command = ["train", data, SMALL, "--config", write_config(content)]
    first = run(*command)
    assert "args.json: run_name changes nothing here" in first.err
    assert [row["num_updates"] for row in first.rows("train")] == [3, 6, 9]
    assert [row["num_updates"] for row in first.rows("valid")] == [4, 5, 8, 9]  # and not after the epoch's 6

    run("train", data, SMALL, printed_flags(first.err), "--save-dir flags")
    assert saved("flags")["config"]["optimization"] == saved("a b")["config"]["optimization"]
    sizes = {"encoder_layers": 1, "encoder_embed_dim": 16, "tokens_per_sample": 16}
    lmkit.train(data, config="args.json", task="masked_lm", save_dir="python", **sizes)
    shutil.copytree("a b", "whole")
    shutil.rmtree("a b")
    Path("a b").mkdir()
    shutil.copy("whole/checkpoint_1_5.pt", "a b/checkpoint_last.pt")
    resumed = run(*command).err
    assert "after update 5" in resumed
    assert "changes from" not in resumed
    assert [name for name in ("flags", "python", "a b") if not same_weights("whole", name)] == []


@pytest.mark.parametrize(
    ("model", "script_keys"),
    [
        (("bert", "MaskedLM"), {"max_seq_length": 12, "mlm_probability": 0.3, "line_by_line": True}),
        (("gpt2", "CausalLM"), {"block_size": 12, "validation_split_percentage": 20}),
    ],
)
def test_the_file_of_an_example_script_trains_after_the_command_that_it_suggests(model, script_keys):
    save_model("model", *model)
    save_tokenizer("model", mask_token="<mask>")
    Path("my text.txt").write_text("red sky green leaf blue sea\n\n" * 40)
    content = {"model_name_or_path": "model", "train_file": "my text.txt", "do_train": True, "do_eval": True}
    command = ["train --log-format json --config", write_config(content | script_keys | {"max_steps": 2})]
    run(suggested_command(run(*command, status=2).err))
    assert [row["split"] for row in run(*command, "DATA").rows()] == ["train_tail", "valid"]
    assert saved("trainer_output")["config"]["task"]["tokens_per_sample"] == 12


def test_a_file_of_fengshenbang_trains():
    text = "\n".join(prose(3, seed) for seed in range(12))
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(text.split()))]))
    make_data("made", text, flags="--tokenizer vocab.txt --dataset-impl megatron")
    for suffix in (".bin", ".idx"):
        shutil.copy(f"made/train{suffix}", f"corpus{suffix}")
    content = {"megatron_data_path": "corpus", "megatron_data_impl": "mmap", "megatron_splits_string": "3,1,0"}
    content |= {"megatron_seed": 5, "megatron_binary_head": True, "max_steps": 2, "evaluation_strategy": "steps"}
    has(options(content, ""), model="bert_base", norm_eps=1e-5, tokens_per_sample=512, split=[3, 1, 0], seed=5)
    has(options(content | {"megatron_binary_head": False}, "other"), binary_head="none", data="other", data_path=[])
    has(options(content | {"megatron_data_path": [1, "a", 2, "b"]}, ""), data_path=["1", "a", "2", "b"])
    small = "--tokenizer vocab.txt --encoder-layers 1 --encoder-embed-dim 16 --log-format json"
    result = run("train --config", write_config(content), small)
    assert "sop_loss" in result.rows("valid")[0]
    assert shlex.split(printed_flags(result.err))[:4] == ["--task", "bert_pretraining", "--arch", "bert_base"]


def test_a_plugin_declares_a_layout():
    content = {"corpus": {"noise": 0.4}, "hf": {"learning_rate": 0.5}}
    with pytest.raises(lmkit.UserError, match="line 6: hf.learning_rate .* add the plugin"):
        options(content)

    def read(file):
        file.set("mask_prob", file.get("corpus.noise", float), "corpus.noise")

    try:
        lmkit.register_config_layout("Mine", keys=["corpus"], training_arguments="hf")(read)
        has(options(content), mask_prob=0.4, lr=[0.5])
        with pytest.raises(lmkit.UserError, match=r"line 3: corpus.noize is not a key of Mine's files. Did you mean"):
            options({"corpus": {"noize": 0.4}})
    finally:
        del registration.LAYOUTS["Mine"]


def test_the_manual_names_every_key():
    page = (ROOT / "docs/training_arguments.md").read_text()
    explained = keys.ALL_KEYS - set(" ".join(keys.HARMLESS.values()).split())
    assert sorted(key for key in explained if f"`{key}`" not in page) == []


def test_a_pickled_file_is_refused_with_the_way_to_a_text_one():
    torch.save({"learning_rate": 1e-3}, "training_args.bin")
    assert "to_json_string()" in refusal("train data --task masked_lm --config training_args.bin")
