# The defaults of the stand-alone trainer affjljoo3581/GPT2. README.md has its flags beside ours.
task:
  _name: language_modeling
  sample_break_mode: eos  # one line a sample; a longer one is split, not dropped
  tokens_per_sample: 64

model:
  _name: gpt2
  decoder_layers: 12
  decoder_embed_dim: 1024  # the feed-forward layer is 4 times as wide
  decoder_attention_heads: 16
  activation_fn: swish
  dropout: 0.1
  attention_dropout: 0.1

dataset:
  batch_size: 64
  validate_interval_updates: 500

optimizer:
  _name: adamw
  adam_betas: [0.9, 0.999]
  weight_decay: 0.01

lr_scheduler:
  _name: polynomial_decay  # linear, down to 0 at the last update

optimization:
  lr: [0.0001]
  clip_norm: 0
  max_update: 1000000

checkpoint:
  save_interval_updates: 1000
  keep_interval_updates: 1
  no_epoch_checkpoints: true
