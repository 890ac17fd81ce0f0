# Teaches SmolVLM to name a drawing as `shape/colour`. It needs Pillow.
#   python examples/draw_shapes.py
#   truetune train examples/shapes.yaml
output: runs/shapes
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
vision:
  processor: {do_image_splitting: false} # one tile for each image instead of 17
data:
  train: runs/shapes-data/train.jsonl
  validation: runs/shapes-data/validation.jsonl
lora:
  rank: 8
train:
  batch_size: 4
optimizer:
  lr: 1e-3
