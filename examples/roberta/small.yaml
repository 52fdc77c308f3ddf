# RoBERTa's architecture and objective, at a size that two CPU cores can train.
task:
  _name: masked_lm
  sample_break_mode: complete
  tokens_per_sample: 128

model:
  _name: roberta_prenorm
  encoder_layers: 4
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4

dataset:
  max_tokens: 4096

optimization:
  max_update: 10000
  lr: [0.001]
