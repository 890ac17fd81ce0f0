"""Which samples form a step, and how they are laid out in micro-batches."""
