"""The forward pass and the loss, with their fast paths."""
