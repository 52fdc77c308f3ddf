"""Every key of `TrainingArguments` in transformers 4 and 5, and the keys that transformers' example scripts add."""

from typing import Any, NamedTuple


class Renamed(NamedTuple):
    """A key that is one of lmkit's options under another name."""

    option: str
    kind: type
    default: Any = None  # Hugging Face's


RENAMED = {
    "output_dir": Renamed("save_dir", str, "trainer_output"),
    "per_device_train_batch_size": Renamed("batch_size", int),
    "per_gpu_train_batch_size": Renamed("batch_size", int),  # in transformers too, the old spelling wins
    "per_device_eval_batch_size": Renamed("batch_size_valid", int),
    "per_gpu_eval_batch_size": Renamed("batch_size_valid", int),
    "gradient_accumulation_steps": Renamed("update_freq", int, 1),
    "learning_rate": Renamed("lr", float, 5e-5),
    "weight_decay": Renamed("weight_decay", float, 0.0),
    "adam_epsilon": Renamed("adam_eps", float, 1e-8),
    "seed": Renamed("seed", int, 42),
    "dataloader_num_workers": Renamed("num_workers", int),
    "ddp_bucket_cap_mb": Renamed("bucket_cap_mb", int),
    "mlm_probability": Renamed("mask_prob", float),
    "max_seq_length": Renamed("tokens_per_sample", int),
    "block_size": Renamed("tokens_per_sample", int),
    "max_source_length": Renamed("max_source_positions", int),
    "max_target_length": Renamed("max_target_positions", int),
    "max_train_samples": Renamed("few_shot", int),
}

# Keys that turn on one of lmkit's switches.
SWITCHES = {
    "use_cpu": "cpu",
    "no_cuda": "cpu",
    "torch_compile": "compile",
    "gradient_checkpointing": "checkpoint_activations",
    "activation_checkpointing": "checkpoint_activations",
    "save_only_model": "no_save_optimizer_state",
    "disable_tqdm": "no_progress_bar",
}

# Keys that belong to `lmkit-preprocess`, each with its flag there, or None if it has none.
PREPROCESSING = {
    "train_file": "--trainpref",
    "validation_file": "--validpref",
    "test_file": "--testpref",
    "preprocessing_num_workers": "--workers",
    "tokenizer_name": None,
    "keep_linebreaks": None,
    "dataset_name": None,
    "dataset_config_name": None,
    "task_name": None,
    "text_column": "--source-column",
    "summary_column": "--target-column",
    "text_column_name": "--text-column",
    "label_column_name": "--label-column",
}

# Keys whose meaning depends on their value or on other keys. Functions in this package read them.
INTERPRETED = """
    max_steps num_train_epochs dataloader_drop_last max_grad_norm optim adafactor adam_beta1 adam_beta2
    label_smoothing_factor lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio fp16 bf16
    eval_strategy evaluation_strategy evaluate_during_training do_eval eval_steps eval_delay
    metric_for_best_model greater_is_better load_best_model_at_end save_strategy save_steps save_total_limit
    resume_from_checkpoint logging_strategy logging_steps logging_dir report_to ddp_backend fsdp deepspeed
    accelerator_config train_sampling_strategy do_train model_name_or_path model_revision model_type config_name
    line_by_line validation_split_percentage ignore_pad_token_for_loss
""".split()  # noqa: SIM905

# Keys that do not change what is learnt, by the reason that the notice gives.
HARMLESS = {
    "lmkit never overwrites a run, and the same command resumes it exactly": """
        overwrite_output_dir ignore_data_skip restore_callback_states_from_checkpoint enable_jit_checkpoint
    """,
    "lmkit writes its own checkpoints, which lmkit-convert exports, and uploads nothing": """
        save_safetensors save_on_each_node push_to_hub push_to_hub_model_id push_to_hub_organization push_to_hub_token
        hub_model_id hub_strategy hub_token hub_private_repo hub_always_push hub_revision
    """,
    "lmkit does its own logging": """
        logging_first_step logging_nan_inf_filter log_level log_level_replica log_on_each_node run_name project
        trackio_space_id trackio_bucket_id trackio_static_space_id include_tokens_per_second
        include_num_input_tokens_seen skip_memory_metrics debug tpu_metrics_debug
    """,
    "the task decides how it is validated, on the whole split": """
        prediction_loss_only eval_on_start eval_accumulation_steps eval_do_concat_batches eval_use_gather_object
        batch_eval_metrics include_inputs_for_metrics include_for_metrics label_names use_legacy_prediction_loop
        jit_mode_eval bf16_full_eval fp16_full_eval max_eval_samples max_val_samples n_best_size
        return_entity_level_metrics
    """,
    "--eval-bleu or --eval-rouge turns on generation in validation, and --eval-bleu-args sets its options": """
        predict_with_generate generation_max_length generation_num_beams generation_config num_beams
        val_max_target_length
    """,
    "lmkit-predict and lmkit-validate read a test set": "do_predict max_predict_samples",
    "lmkit's models skip padding, so batches are neither padded nor grouped by length": """
        group_by_length length_column_name sortish_sampler pad_to_max_length
    """,
    "--seed also decides the order of the samples": "data_seed",
    "lmkit loads batches itself": """
        dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order
        dataloader_multiprocessing_context remove_unused_columns dispatch_batches streaming overwrite_cache
    """,
    "lmkit chooses its kernels and the device, and manages memory itself": """
        tf32 fp16_opt_level fp16_backend half_precision_backend torch_compile_backend torch_compile_mode torchdynamo
        use_liger_kernel liger_kernel_config use_ipex use_mps_device use_cache torch_empty_cache_steps
        auto_find_batch_size gradient_checkpointing_kwargs activation_checkpointing_kwargs full_determinism
        attn_implementation torch_dtype dtype low_cpu_mem_usage
    """,
    "lmkit sets up its ranks itself": """
        local_rank ddp_timeout ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph xpu_backend
        average_tokens_across_devices fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap ray_scope
    """,
    "transformers only derives such values from other keys": """
        _n_gpu train_batch_size eval_batch_size distributed_state deepspeed_plugin __cached__setup_devices
    """,
    "lmkit loads models itself, with the HF_HOME and HF_TOKEN of the environment, and never runs their code": """
        cache_dir token use_auth_token use_fast_tokenizer trust_remote_code ignore_mismatched_sizes
    """,
}

# Keys that are refused unless they are off, by the reason and the cure.
REFUSED = {
    "lmkit has no equivalent. Remove it.": """
        neftune_noise_alpha optim_args optim_target_modules past_index tpu_num_cores mp_parameters forced_bos_token
        label_all_tokens
    """,
    "lmkit divides a model only with --ddp-backend fully_sharded. Use that instead.": """
        sharded_ddp tp_size parallelism_config model_parallel
    """,
    "lmkit's batch size is always that of one rank. Divide it by their number instead.": "split_batches",
    "Give the model's sizes as flags instead, such as --encoder-layers.": "config_overrides",
}

ALL_KEYS = frozenset(
    [*RENAMED, *SWITCHES, *PREPROCESSING, *INTERPRETED, *" ".join([*HARMLESS.values(), *REFUSED.values()]).split()]
)
# The keys that show a file to be Hugging Face's. The others are also options of lmkit.
OWN_KEYS = ALL_KEYS - {"seed", "weight_decay", "fp16", "bf16", "ddp_backend", "warmup_ratio", "max_seq_length"}
