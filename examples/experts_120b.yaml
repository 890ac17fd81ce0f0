# A 120B mixture of experts in full, from its MXFP4 checkpoint, on 64 GPUs of 80 GB. NOT YET RUN on such hardware:
# `python -m benchmarks.large_models` assembles it on torch's fake process group.
# Run `truetune rehearse` with it first.
model:
  name: openai/gpt-oss-120b
  precision: bf16
data:
  train: chats.jsonl
  max_length: 4096
train:
  batch_size: 256
optimizer:
  lr: 5e-6
parallel:
  expert: 32  # 4 of the 128 experts on each rank, sharded between the two ranks that hold them
slurm:  # for `truetune submit`; add your account and partition
  nodes: 8
  gpus_per_node: 8
  time: 4:00:00
