"""Times data preparation: against TRL on the same file, at ten times the rows, and on a second start.

    python benchmarks/data_preparation.py gsm8k-test.jsonl

The file holds `question` and `answer`; its rows are numbered and repeated to make chats. Each figure comes from a
fresh process with an empty cache, and leaves out imports and loading the model. Run it on an idle machine.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare_truetune(path: str) -> float:
    """Return the seconds that truetune takes to prepare the file."""
    from truetune import Recipe
    from truetune.data.prepare import DataDigests
    from truetune.model.loading.info import ModelInfo
    from truetune.model.loading.source import locate
    from truetune.monitor.terminal import Terminal
    from truetune.recipe.schema import updated
    from truetune.training.job import data_settings, load_data

    recipe = Recipe(model={"name": MODEL}, data={"train": path})
    model = ModelInfo.of(locate(MODEL), recipe)
    recipe = updated(recipe, data_settings(recipe, model.config))
    started = time.perf_counter()
    load_data(recipe, DataDigests.of(recipe.data), model, Terminal(quiet=True))
    return time.perf_counter() - started


def prepare_trl(path: str, processes: int | None) -> float:
    """Return the seconds that TRL takes to prepare the file."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = SFTConfig(
        f"{path}.run", assistant_only_loss=True, dataset_num_proc=processes, use_cpu=True, report_to="none"
    )
    started = time.perf_counter()
    SFTTrainer(
        model, config, train_dataset=load_dataset("json", data_files=path, split="train"), processing_class=tokenizer
    )
    return time.perf_counter() - started


def measure(who: str, path: Path, cache: Path) -> float:
    """Prepare the file in a new process, print its time and peak memory, and return the seconds."""
    environment = {**os.environ, "TRUETUNE_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache)}
    command = [sys.executable, __file__, str(path), "--one", who]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{who} failed:\n{done.stderr[-3000:]}")
    seconds, peak = json.loads(done.stdout.splitlines()[-1])
    print(f"{who:<16} {path.stem:>8} rows {seconds:8.1f} s   peak memory {peak:.2f} GB", flush=True)
    return seconds


def write_chats(source: Path, path: Path, rows: int) -> Path:
    records = [json.loads(line) for line in source.read_text().splitlines()]
    with path.open("w") as file:
        for number, record in enumerate(islice(cycle(records), rows)):
            turns = {"user": f"{number}. {record['question']}", "assistant": record["answer"]}
            file.write(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}) + "\n"
            )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if who := options.one:
        path = str(options.data)
        processes = os.cpu_count() if "all cores" in who else None
        seconds = prepare_trl(path, processes) if who.startswith("TRL") else prepare_truetune(path)
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9]))
        return
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        small, large = (write_chats(options.data, home / f"{n}.jsonl", n) for n in (options.rows, 10 * options.rows))
        ours = measure("truetune", small, home / "ours")
        theirs = min(measure(who, small, home / who) for who in ("TRL", "TRL, all cores"))
        tenfold = measure("truetune", large, home / "ours")
        measure("second start", large, home / "ours")
    print(f"{theirs / ours:.1f} times TRL's best speed. Ten times the rows take {tenfold / ours:.1f} times as long.")


if __name__ == "__main__":
    main()
