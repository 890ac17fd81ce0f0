"""What training minimises. An objective knows nothing of micro-batches or ranks."""
