"""The standalone verifier. It loads an export as any user would and measures it, but makes no comparison.

It runs in a fresh process that cannot import truetune, so its imports are relative. The trainer measures its own model
with the same functions, so that both sides are measured alike.
"""
