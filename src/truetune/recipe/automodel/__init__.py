"""Translating NeMo Automodel recipes into truetune recipes. No class or function that they name is imported."""
