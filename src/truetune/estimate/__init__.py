"""Estimates of a run's FLOPs, memory and time, made without weights."""
