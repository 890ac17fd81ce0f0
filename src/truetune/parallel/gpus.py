"""Counts the GPUs that this process can use, and explains why it cannot use others."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from truetune.errors import BadInput, count, one_line

DRIVER_FILE = Path("/proc/driver/nvidia/version")


def count_usable() -> int:
    """Return the number of visible GPUs. Raises if torch counts some but cannot start CUDA on them."""
    with warnings.catch_warnings(action="ignore"):  # the error below gives the cause
        is_available = torch.cuda.is_available()
        present = torch.cuda.device_count()
    if is_available:
        return present
    if not present:
        return 0
    raise BadInput(
        f"This machine has {count(present, 'GPU')}, but torch {torch.__version__} (built for CUDA "
        f"{torch.version.cuda}) cannot use {_driver()}. {_start_error()}\n"
        "Update the driver, or install a torch that is built for an older CUDA. "
        'To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'
    )


def why_unused() -> str | None:
    """Return a sentence that says why a CPU run leaves a GPU idle, or None if there is none or the user hid it."""
    if torch.backends.mps.is_available():
        return "truetune does not use Apple's GPU, so this run trains on the CPU."
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if DRIVER_FILE.exists() and torch.version.cuda is None and not is_hidden:
        return f"This machine has an NVIDIA driver, but torch {torch.__version__} is built without CUDA."
    return None


def _driver() -> str:
    """Return a phrase that names the NVIDIA driver, with its version if that is known."""
    with suppress(OSError):
        if version := re.search(r"\s(\d+\.\d+(\.\d+)?)\s", DRIVER_FILE.read_text()):
            return f"its NVIDIA driver, version {version[1]}"
    return "its NVIDIA driver"


def _start_error() -> str:
    """Return the error that initializing CUDA raises, or an empty string."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return one_line(error)
    return ""
