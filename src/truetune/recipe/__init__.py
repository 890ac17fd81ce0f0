"""The recipe: its schema, YAML and overrides. Imports no torch, so a typo fails at once."""
