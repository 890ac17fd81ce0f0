"""Assembly and the loop. Names no parallel axis."""
