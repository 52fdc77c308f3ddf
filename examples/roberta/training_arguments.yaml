# A short run in the terms of Hugging Face's TrainingArguments. See docs/training_arguments.md.
output_dir: mlm
per_device_train_batch_size: 16
learning_rate: 3e-3
lr_scheduler_type: cosine
warmup_ratio: 0.2
max_steps: 200
evaluation_strategy: steps
logging_steps: 100
dataloader_pin_memory: false
