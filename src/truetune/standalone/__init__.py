"""Loads an export as any user would, and reports what it finds. It judges nothing.

It runs in a fresh process that cannot import truetune, so its imports are relative. The trainer measures its own model
with the functions here, so that both sides are measured alike.
"""
