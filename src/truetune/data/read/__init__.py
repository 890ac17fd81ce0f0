"""Read data files and data sets as records that carry their line numbers."""
