"""Everything that needs a GPU, without a download: the `gpu` tests, then truetune against a plain transformers loop.

    python -m benchmarks.gpu [tests] [8b-lora] [1b-full]

The models have the shapes of Llama 3 8B and Llama 3.2 1B, and random weights. It needs one GPU of 80 GB, and 20 GB of
disk. `tiny` tries the script itself, also on a CPU.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from transformers import LlamaConfig

from benchmarks.runs import Task, measure, table
from tests.support import tiny

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": tiny.VOCABULARY}
# Sizes, whether adapted, and the longest sample.
CASES = {"8b-lora": (_8B, True, 4096), "1b-full": (_1B, False, 4096), "tiny": (_TINY, True, 64)}
BATCH, STEPS = 16, 5


def compare(name: str, folder: Path) -> None:
    """Lengths vary, so a recompilation would show. Every token is a target, and no two samples begin alike."""
    (sizes, lora, longest), draw, has_gpu = CASES[name], random.Random(0), torch.cuda.is_available()
    tiny.save(folder, "llama")  # for its tokenizer
    (folder / "model.safetensors").unlink()
    (config := LlamaConfig(**_LLAMA | sizes, dtype="bfloat16")).save_pretrained(folder)
    ids = [
        draw.choices(range(3, config.vocab_size), k=draw.randint(longest // 2, longest)) for _ in range(BATCH * STEPS)
    ]
    task = Task(
        str(folder), [{"input_ids": own, "labels": own} for own in ids], lora, BATCH, "bf16" if has_gpu else "fp32"
    )
    plain = measure("plain", replace(task, keys={"batch": 1})).tokens_per_second
    for compiles in (False, True)[: 1 + has_gpu]:
        found = measure("truetune", replace(task, keys={"model.init": "random", "train.compile": compiles}))
        speed, last = found.tokens_per_second, found.lines[-1]
        figures = (
            f"{speed:,.0f}",
            f"{plain:,.0f}",
            f"{speed / plain:.2f}",
            f"{last['mfu']:.0%}" if "mfu" in last else "",
        )
        refusals = [line for line in found.output.splitlines() if " is off" in line]
        table(name, json.dumps(compiles and "Compilation is off" not in found.output), *figures, f"{found.startup:.0f}")
        print(*refusals, sep="\n", end="\n" * bool(refusals), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["tests", "8b-lora", "1b-full"])
    parts = parser.parse_args().parts
    if unknown := set(parts) - {"tests", *CASES}:
        parser.error(f"there is no part {unknown.pop()}")
    if set(parts) != {"tiny"} and not torch.cuda.is_available():
        sys.exit("This machine has no GPU.")
    failed = "tests" in parts and subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"]).returncode
    table("Work", "Compiled", "Tokens per second", "Plain loop", "Ratio", "MFU", "Start, s", is_header=True)
    for name in filter(CASES.__contains__, parts):
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))
    sys.exit(failed)


if __name__ == "__main__":
    main()
