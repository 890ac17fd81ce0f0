"""`python -P __main__.py EXPORT PROBES OUT [BYTES]`, where BYTES limits the weights that are held in memory."""

import importlib
import sys
import types
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.modules["truetune"] = None  # type: ignore[assignment]  # any import of it now fails
    sys.modules["stranger"] = package = types.ModuleType("stranger")
    package.__path__ = [str(Path(__file__).parent)]
    warnings.simplefilter("ignore")
    importlib.import_module("stranger.visit").main(*map(Path, sys.argv[1:4]), *map(int, sys.argv[4:]))
