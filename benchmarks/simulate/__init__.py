"""Whole runs at real sizes on the simulated GPU, without their arithmetic."""
