"""Remote code: models and tokenizers that bring their own Python modules."""
