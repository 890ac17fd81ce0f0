"""How each parallel axis splits a model."""
