# A 49B dense model in full, on 32 GPUs of 80 GB. NOT YET RUN on such hardware, nor with this model's own code:
# `python -m benchmarks.large_models` assembles a model of its kind and size on torch's fake process group.
# Run `truetune rehearse` with it first.
model:
  name: nvidia/Llama-3_3-Nemotron-Super-49B-v1_5
  trust_remote_code: true
  precision: bf16
data:
  train: chats.jsonl
  max_length: 8192
train:
  batch_size: 128
optimizer:
  lr: 5e-6
parallel:
  tensor: 8  # one node
  sequence: true
  pipeline: 2
slurm:  # for `truetune submit`; add your account and partition
  nodes: 4
  gpus_per_node: 8
  time: 4:00:00
