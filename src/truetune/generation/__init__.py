"""Generating text with an export or a base model, loaded with stock transformers."""
