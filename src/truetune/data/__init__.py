"""From files to samples, from samples to steps, from steps to micro-batches."""
