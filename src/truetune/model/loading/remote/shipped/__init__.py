"""Modules that are copied into exports, each with a few lines added that name the model's classes.

They import only torch and transformers. Training runs on the same copies, so the export is what was trained.
"""
