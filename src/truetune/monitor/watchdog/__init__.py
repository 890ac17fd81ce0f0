"""Noticing that a run hangs or has broken, and saying which rank is the cause."""
