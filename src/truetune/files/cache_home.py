"""Where truetune keeps files between runs."""

import os
from pathlib import Path


def cache_home() -> Path:
    """Return $TRUETUNE_CACHE, or else `truetune` in the user's cache folder. The folder may not exist yet."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRUETUNE_CACHE") or user_cache / "truetune")
