"""Tiny models, reference implementations and tools that the tests share."""
