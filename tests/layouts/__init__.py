"""Tests that compare combinations of parallel axes with the reference loop."""
