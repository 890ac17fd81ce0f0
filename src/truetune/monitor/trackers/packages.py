"""Checks that the recipe's trackers are installed, without importing them."""

import sys
from importlib.util import find_spec

from truetune.errors import BadInput
from truetune.recipe.schema import Trackers


def require_packages(trackers: Trackers) -> None:
    """Refuse a tracker whose package is missing. A tracker's key, its package and its extra have the same name."""
    for name, options in trackers:
        if options is not None and not _is_installed(name):
            raise BadInput(f"trackers.{name} needs the package {name}, which is not installed. {how_to_install(name)}")


def how_to_install(name: str) -> str:
    """Return a sentence that says how to install a tracker or turn it off."""
    return f"Run `pip install 'truetune[{name}]'`, or train without it: --trackers.{name} false."


def _is_installed(name: str) -> bool:
    # A folder of logs with the package's name, such as `wandb`, is found as a package that has no file.
    if module := sys.modules.get(name):
        return not hasattr(module, "__path__") or getattr(module, "__file__", None) is not None
    spec = find_spec(name)
    return spec is not None and spec.origin is not None
