"""Compare every layout with the reference loop, or only the cases whose names contain all the given words.

python -m tests.layouts [--seed N] [WORD]...
"""

import argparse
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

from tests.layouts import matrix


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    chosen = [case for case in matrix.cases(options.seed) if set(options.words) <= set(str(case).split())]
    errors = []
    for case in chosen:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            try:
                errors.append(matrix.check(case, Path(folder)))
                print(f"{errors[-1]:.1e}  {case}", flush=True)
            except Exception:
                print(f"FAILED   {case}\n{traceback.format_exc()}", flush=True)
    print(f"{len(errors)} of {len(chosen)} cases pass. The worst gradient error is {max(errors, default=0):.1e}.")
    return not chosen or len(errors) < len(chosen)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRUETUNE_CACHE"]:
        sys.exit(main())
