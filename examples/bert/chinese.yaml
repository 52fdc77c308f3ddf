# Chinese BERT-base, with the optimizer settings of Fengshenbang-LM's pretrain_bert.sh. See README.md.
task:
  _name: bert_pretraining
  tokens_per_sample: 512
  mask_whole_words: true
  word_segmenter: jieba
  mask_max_ngram: 3

model:
  _name: bert_base

dataset:
  batch_size: 16

optimizer:
  _name: adamw
  adam_betas: [0.9, 0.999]
  weight_decay: 0.01

lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 50000

optimization:
  lr: [1e-4]
  clip_norm: 1.0
  max_update: 536877

checkpoint:
  save_interval_updates: 5000
  keep_interval_updates: 1
  keep_best_checkpoints: 3
