"""Models and tokenizers that bring their own code."""
