"""Puts the simulated CUDA device of `cuda/` into this process or into others. Imports no torch."""

import importlib.util
import os
import runpy
import shutil
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("cuda")
CARDS = ("h100", "4090", "t4")


def why_unavailable():
    """Return the reason why this machine cannot simulate a card, or None."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not shutil.which("g++"):
        return "the simulated GPU needs a C++ compiler, and there is no g++ on the PATH"
    if (Path(importlib.util.find_spec("torch").origin).parent / "lib/libtorch_cuda.so").exists():
        return "the simulated GPU needs the CPU build of torch"
    return None


def variables(card):
    """Return the environment variables that give the card to a new process."""
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != str(FOLDER)]
    return {"SIMULATED_CUDA": card, "PYTHONPATH": os.pathsep.join([str(FOLDER), *others])}


def plug_in(card):
    """Give the card to this process, which must not have imported torch yet, and to its children."""
    os.environ.update(variables(card))
    if str(FOLDER) not in sys.path:  # else Python has run sitecustomize.py itself
        assert "torch" not in sys.modules, "torch looks for CUDA only once, as it is imported"
        sys.path.insert(0, str(FOLDER))
        runpy.run_path(str(FOLDER / "sitecustomize.py"))


def simulated():
    """Return the name of the card that this process simulates, or None."""
    return os.environ.get("SIMULATED_CUDA") or None
