"""Building, loading and running an unmodified transformers model, with or without LoRA."""
