"""Answers from an export or a base model, loaded with plain transformers."""
