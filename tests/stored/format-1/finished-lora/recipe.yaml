output: finished-lora
seed: 0
model:
  name: model
  trust_remote_code: false
  init: pretrained
  precision: fp32
  keep_fp32: []
data:
  train: chats.jsonl
  validation: null
  columns: {}
  prompt_template: null
  encoding: null
  chat_template: null
  template_args: {}
  train_on: replies
  max_length: 256
  overlong: error
  invalid: error
  shuffle: true
  packing: true
  date: '2026-12-25'
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets:
  - all-linear
  exclude: []
train:
  epochs: 1
  steps: 4
  batch_size: 2
  batch_tokens: null
  balancing_loss: 0.0
  micro_batch_tokens: 1024
  validate_every: null
  activation_checkpointing: false
  compile: false
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: constant
  warmup_steps: 0
parallel:
  replicas: 1
  tensor: 1
  sequence: false
  pipeline: 1
  virtual_stages: 1
  context: 1
  expert: 1
  reshard_after_forward: false
  timeout_seconds: 600.0
checkpoint:
  every: null
  keep: 2
export:
  dtype: source
env: {}
slurm: {}
