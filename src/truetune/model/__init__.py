"""An unmodified transformers model: building, loading, adapting, and running it fast."""
