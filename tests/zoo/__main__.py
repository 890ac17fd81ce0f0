"""Trains a tiny model of every type, or of the given ones, and writes the support table once all have a result.

python -m tests.zoo [TYPE]...
"""

import dataclasses
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

from tests.zoo import models, table
from tests.zoo.check import FAILED, Result, check_apart

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "runs/zoo"


def main(kinds):
    if unknown := sorted(set(kinds) - set(models.TYPES)):
        return f"transformers has no causal LM of type {', '.join(unknown)}"
    RESULTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRUETUNE_CACHE"] = cache
        with ProcessPoolExecutor(max(2, os.cpu_count() // 2), mp_context=multiprocessing.get_context("spawn")) as pool:
            for result in pool.map(check_apart, kinds or models.TYPES):
                cells = "  ".join(f"{column}: {cell}" for column, cell in result.cells.items())
                print(f"{result.kind:<28}{cells}  {result.worst:.0e}", *result.reasons, sep="\n    ", flush=True)
                (RESULTS / f"{result.kind}.json").write_text(json.dumps(dataclasses.asdict(result)))
    paths = (RESULTS / f"{kind}.json" for kind in models.TYPES)
    results = [Result(**json.loads(path.read_text())) for path in paths if path.exists()]
    if failed := [result.kind for result in results if FAILED in result.cells.values()]:
        return f"failed: {' '.join(failed)}"
    if len(results) == len(models.TYPES):
        table.write(ROOT / "docs/support.md", results)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
