"""The parts of `python -m benchmarks.gpu`, and the code that runs them and keeps their results."""
