"""`python -P __main__.py EXPORT PROBES OUT LIMITS`, where LIMITS is a JSON object of `room` and `gpu_room`."""

import importlib
import json
import sys
import types
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.modules["truetune"] = None  # type: ignore[assignment]  # any import of it now fails
    sys.modules["standalone"] = package = types.ModuleType("standalone")
    package.__path__ = [str(Path(__file__).parent)]
    warnings.simplefilter("ignore")
    importlib.import_module("standalone.verifier").main(*map(Path, sys.argv[1:4]), **json.loads(sys.argv[4]))
