# The recipe of ReasonBERT's authors, for one device. Give --finetune-from-model too: see README.md.
task:
  _name: hybrid_table_mlm
  tokens_per_sample: 512
  max_query_length: 100
  max_evidence_length: 200
  max_cell_length: 20
  max_columns: 5
  mask_prob: 0.15
  row_column_loss: mean

model:
  _name: tapas_base

dataset:
  batch_size: 32

optimizer:
  _name: adamw
  adam_betas: [0.9, 0.999]
  weight_decay: 0.01

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 10000

optimization:
  lr: [1e-4]
  clip_norm: 1.0
  update_freq: [4]
  max_epoch: 10

checkpoint:
  save_interval_updates: 5000
  keep_interval_updates: 3
