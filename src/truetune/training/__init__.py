"""A training run: resolving the recipe, building the trainer, the loop and saving. Start reading at `runner`."""
