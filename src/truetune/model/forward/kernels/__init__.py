"""The ways to compute attention over a packed row, and the start-up check that chooses among them."""
