"""Tests that train a tiny model of every causal-LM type in transformers."""
