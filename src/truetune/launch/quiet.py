"""Silences libraries in truetune's own processes. A program that calls `truetune.train` keeps its settings."""

import os


def quiet_libraries() -> None:
    """Turn off the Hugging Face libraries' warnings and telemetry. Call this before importing them.

    truetune itself reports the warnings that matter.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
