"""Bringing the JSON files of older runs up to date.

Each function takes a file's content, after its checksum has been checked, and returns it as this release would have
written it. Nothing on the disk changes.
"""

from typing import Any

Content = dict[str, Any]

# Stored as `defaults` in a manifest. Raise it when a recipe default changes, since a stored recipe cannot tell the old
# default from the user's choice.
DEFAULTS_VERSION = 2


def manifest(content: Content) -> Content:
    """Upgrade a checkpoint's manifest.json. One without `habits` has no prompt statistics."""
    upgraded = {"habits": {}, "tokenizer_files": {}, **content, "defaults": DEFAULTS_VERSION}
    recipe = content["recipe"]
    if content.get("defaults", 1) == 1 and recipe["export"]["dtype"] == "source":
        # `source` was the default then, and rounding to it can undo the training.
        upgraded["recipe"] = recipe | {"export": recipe["export"] | {"dtype": "auto"}}
    return upgraded


def run_info(content: Content) -> Content:
    """Upgrade run.json. A run without `predates_own_balance` began before a model's own balancing loss was trained."""
    return {"asked_warmup": None, "predates_own_balance": True, **content}


def recorded(content: Content) -> Content:
    """Upgrade a checkpoint's probes.json. One without `pictures` has no images."""
    return {"pictures": [None for _ in content["samples"]], **content}


def reference(content: Content) -> Content:
    """Upgrade probes/probes.json. One without `sees` and `processor` describes a text model.

    The standalone verifier cannot import this module, so it has the same two defaults.
    """
    return {"sees": False, "processor": None, **content}
