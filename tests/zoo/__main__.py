"""Train a tiny model of every type, or of the given ones, and write the support table once all have a result.

python -m tests.zoo [--only training|axes] [TYPE]...
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

from tests.zoo import models, table
from tests.zoo.check import FAILED, PARTS, Result, check_apart

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "runs/zoo"


def main(kinds, parts):
    if unknown := sorted(set(kinds) - set(models.TYPES)):
        return f"transformers has no causal LM of type {', '.join(unknown)}"
    RESULTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRUETUNE_CACHE"] = cache
        with ProcessPoolExecutor(max(2, os.cpu_count() // 2), mp_context=multiprocessing.get_context("spawn")) as pool:
            for result in pool.map(partial(check_apart, parts=parts), kinds or models.TYPES):
                cells = "  ".join(f"{column}: {cell}" for column, cell in result.cells.items())
                reasons = (f"{column}: {reason}" for column, reason in result.reasons.items())
                print(f"{result.kind:<28}{cells}", *reasons, sep="\n    ", flush=True)
                earlier = stored(result.kind) if parts != PARTS else None
                if earlier:
                    earlier.take(result)
                    result = earlier
                (RESULTS / f"{result.kind}.json").write_text(json.dumps(dataclasses.asdict(result)))
    results = list(filter(None, map(stored, models.TYPES)))
    if failed := [result.kind for result in results if FAILED in result.cells.values()]:
        return f"failed: {' '.join(failed)}"
    if len(results) == len(models.TYPES):
        table.write(ROOT / "docs/support.md", results)
    return 0


def stored(kind):
    """Return the saved result of this type, or None."""
    path = RESULTS / f"{kind}.json"
    return Result(**json.loads(path.read_text())) if path.exists() else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("types", nargs="*")
    options = parser.parse_args()
    sys.exit(main(options.types, (options.only,) if options.only else PARTS))
