"""Finding a model's files, building it without weights, and loading them."""
