"""The data pipeline: files become samples, samples form steps, and steps are split into micro-batches."""
