# The recipe of DUAL's authors, for one device. Give --finetune-from-model hf:allenai/longformer-base-4096 too.
task:
  _name: speech_span_qa
  tokens_per_sample: 4096
  max_answer_length: 275

criterion:
  _name: speech_span
  start_weight: 0.4

dataset:
  batch_size: 2
  validate_interval_updates: 500

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 500

optimization:
  lr: [1e-4]
  update_freq: [16]
  max_update: 5000
