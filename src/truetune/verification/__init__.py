"""Verifies that an export is the trained model."""
