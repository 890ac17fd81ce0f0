"""Starts the verifier as a script: `python -P __main__.py EXPORT PROBES OUT LIMITS`.

LIMITS is a JSON object with the optional keys `room` and `gpu_room`. See `verifier.main`.
"""

import importlib
import json
import sys
import types
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.modules["truetune"] = None  # type: ignore[assignment]  # any import of it now fails
    package = types.ModuleType("standalone")
    package.__path__ = [str(Path(__file__).parent)]
    sys.modules["standalone"] = package
    warnings.simplefilter("ignore")
    export, probes, out = map(Path, sys.argv[1:4])
    limits = json.loads(sys.argv[4])
    importlib.import_module("standalone.verifier").main(export, probes, out, **limits)
