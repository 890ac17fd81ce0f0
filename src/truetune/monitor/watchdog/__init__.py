"""Detects that a run hangs or has crashed, and says which rank is the cause."""
