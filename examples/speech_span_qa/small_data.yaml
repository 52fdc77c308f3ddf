# The recipe for some hundreds or thousands of training questions, with no pretraining.
task:
  _name: speech_span_qa

model:
  _name: unit_matcher

dataset:
  batch_size: 16

optimizer:
  _name: adamw
  adam_betas: [0.9, 0.98]
  weight_decay: 0.1

lr_scheduler:
  _name: wsd
  warmup_fraction: 0.1
  decay_fraction: 0.9

optimization:
  lr: [5e-3]
  max_epoch: 6
