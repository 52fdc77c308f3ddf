# BERT-base, on batches of 256 samples. README.md explains how to run it.
task:
  _name: bert_pretraining
  tokens_per_sample: 512
  binary_head: sop
  short_seq_prob: 0.1
  mask_prob: 0.15
  mask_whole_words: true
  mask_max_ngram: 3

model:
  _name: bert_base
  norm_eps: 1e-5

dataset:
  batch_size: 16

optimizer:
  _name: adamw
  adam_betas: [0.9, 0.999]
  weight_decay: 0.01

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 10000
  end_learning_rate: 1e-5

optimization:
  lr: [1e-4]
  clip_norm: 1.0
  update_freq: [16]
  max_update: 1000000

checkpoint:
  save_interval_updates: 10000
  keep_interval_updates: 3
