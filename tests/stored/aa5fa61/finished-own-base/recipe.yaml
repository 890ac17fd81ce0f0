output: finished-own-base
seed: 0
model:
  name: llama-bf16
  trust_remote_code: false
  init: random
  precision: fp32
  keep_fp32: []
  config: {}
  tokenizer: null
data:
  train: text/chats.jsonl
  validation: text/validation.jsonl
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
  date: '2026-12-30'
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  dropout_on: input
  targets:
  - all-linear
  exclude: []
  init: kaiming
  expert_rank: same
train:
  epochs: 1
  step_limit: null
  steps: 6
  batch_size: 2
  batch_tokens: null
  pack_tokens: null
  balancing_loss: 0.0
  micro_batch_tokens: 4096
  validate_every: 3
  activation_checkpointing: false
  compile: false
  peak_tflops: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 1
  warmup_fraction: null
  start_lr: null
  min_lr: 0.0
  decay_steps: null
  cooldown_steps: null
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
  keep: 1
export:
  dtype: source
report:
  answers: 1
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
  ranks_per_node: null
  cpus_per_node: null
  time: null
  account: null
  partition: null
  job_name: null
  directives: []
  setup: []
  srun_options: []
  python: null
  save_seconds: null
  restarts: 3
