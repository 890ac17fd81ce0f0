"""Turning a chat into the same text and tokens that inference will see."""
