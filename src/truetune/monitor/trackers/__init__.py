"""Metrics for TensorBoard, Weights & Biases and MLflow, if the recipe asks for them."""
