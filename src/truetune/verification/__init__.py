"""The proof that the export is the trained model."""
