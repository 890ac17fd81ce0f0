output: finished-lora
seed: 0
model:
  name: model
  revision: null
  trust_remote_code: false
  init: pretrained
  precision: fp32
  quantize: null
  add_tokens: []
  keep_fp32: []
  config: {}
  tokenizer: null
data:
  train: chats.jsonl
  validation: held.jsonl
  columns: {}
  ignore_columns: []
  prompt_template: null
  completion_template: null
  encoding: null
  chat_template: null
  template_args: {}
  train_on: replies
  max_length: 256
  overlong: error
  invalid: error
  allow_omissions: false
  shuffle: true
  packing: true
  date: '2026-12-31'
lora:
  adapter: null
  rank: 2
  alpha: 4.0
  dropout: 0.0
  dropout_on: input
  targets:
  - all-linear
  exclude: []
  optional: []
  init: kaiming
  expert_rank: same
train:
  epochs: 1
  step_limit: null
  steps: 4
  batch_size: 2
  batch_tokens: null
  pack_tokens: null
  balancing_loss: 0.0
  micro_batch_tokens: 4096
  validate_every: 1
  patience: null
  activation_checkpointing: false
  tile_tokens: false
  offload_activations: false
  offload_optimizer: false
  compile: false
  peak_tflops: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: constant
  warmup_steps: 0
  warmup_fraction: null
  start_lr: null
  min_lr: 0.0
  decay_steps: null
  cooldown_steps: null
evaluate:
  metrics:
  - f1
  rows: 200
  max_tokens: 4
  best_by: validation_loss
parallel:
  replicas: 1
  tensor: 1
  sequence: false
  pipeline: 1
  virtual_stages: 1
  context: 1
  expert: 1
  auto: false
  reshard_after_forward: false
  reduce_once_per_step: false
  timeout_seconds: 600.0
checkpoint:
  every: null
  keep: 2
export:
  dtype: auto
  step: best
report:
  answers: 0
trackers:
  tensorboard: null
  wandb: null
  mlflow: null
rehearsal:
  reload_tensor: null
env: {}
slurm:
  nodes: 1
  gpus_per_node: null
  device: null
  ranks_per_node: null
  cpus_per_node: null
  time: null
  account: null
  partition: null
  job_name: null
  directives: []
  setup: []
  container: null
  prepare: null
  srun_options: []
  python: null
  save_seconds: null
  restarts: 3
