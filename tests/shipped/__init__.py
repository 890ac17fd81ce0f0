"""The example recipes, rehearsed with tiny models in the place of theirs."""
