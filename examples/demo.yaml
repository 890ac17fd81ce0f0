# Teaches a small chat model to answer in the form of a ship's log. `make demo` runs it.
output: runs/demo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/ships_log.jsonl  # model-written, by make_demo_data.py
  validation: 0.11
lora:
  rank: 16
train:
  epochs: 2
  batch_size: 8
optimizer:
  lr: 1e-3
