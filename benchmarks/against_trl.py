"""Tokens per second of truetune and of TRL's SFTTrainer, side by side on the same samples.

    python benchmarks/against_trl.py gsm8k-test.jsonl

The file holds `question` and `answer`. It is tokenised once, and both trainers get those tokens in the same order,
with the same optimizer. TRL's settings are swept first, and its fastest is the one compared. Each run is a fresh
process, the two take turns, and the first step of each is left out as warm-up. Run it on an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

BATCH = 16
SWEEP_BATCH = 4  # enough to rank the settings
RANK = 16
LR = {"full": 2e-5, "lora": 2e-4}
LOSS_TOLERANCE = 1e-3
# Activation checkpointing, on by default in TRL, is off in all: it only ever costs time.
TRL_SETTINGS = {
    "batch 1": {"per_device_train_batch_size": 1},
    "batch 2": {"per_device_train_batch_size": 2},
    "batch 4": {"per_device_train_batch_size": 4},
    "batch 4, padding-free": {"per_device_train_batch_size": 4, "padding_free": True},
}


def tokenise(source: Path, model: str, samples: int) -> list[dict[str, list[int]]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = []
    for line in source.read_text().splitlines()[:samples]:
        record = json.loads(line)
        chat = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(record["answer"], add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    if len(rows) < samples:
        sys.exit(f"{source} has {len(rows)} rows, and {samples} are needed.")
    return rows


def run_truetune(task: dict[str, Any]) -> dict[str, list[float]]:
    import truetune

    run = truetune.train(
        {
            "output": task["output"],
            "model": {"name": task["model"], "precision": task["precision"]},
            "data": {"train": task["data"], "shuffle": False},
            "lora": {"rank": RANK} if task["method"] == "lora" else None,
            "train": {"steps": task["steps"], "batch_size": task["batch"]},
            "optimizer": {"lr": LR[task["method"]], "schedule": "constant", "warmup_steps": 0},
        },
        nproc=1,
    )
    return {key: [line[key] for line in run.metrics] for key in ("loss", "seconds")}


def run_trl(task: dict[str, Any]) -> dict[str, list[float]]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from truetune.model.lora import initial_value

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    settings = TRL_SETTINGS[task["settings"]]
    config = SFTConfig(
        output_dir=task["output"],
        max_steps=task["steps"],
        gradient_accumulation_steps=task["batch"] // settings["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        learning_rate=LR[task["method"]],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=task["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    adapters = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(task["model"], dtype=torch.float32),
        config,
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(task["data"]).read_text().splitlines()]),
        peft_config=adapters if task["method"] == "lora" else None,
        callbacks=[Clock()],
    )
    for name, parameter in trainer.model.named_parameters():
        if ".lora_A." in name:  # the same starting point, so that later losses can be compared too
            plain_name = name.removeprefix("base_model.model.").replace(".default.", ".")
            parameter.data.copy_(initial_value(plain_name, parameter.shape, seed=0))
    trainer.train()
    return {
        "loss": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "seconds": [end - start for start, end in pairwise(ends)],
    }


def measure(task: dict[str, Any], rows: list[dict[str, list[int]]]) -> tuple[float, list[float]]:
    """Tokens per second after the first step, and every step's loss."""
    with tempfile.TemporaryDirectory() as scratch:
        data, result = Path(scratch, "tokens.jsonl"), Path(scratch, "result.json")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        task = {**task, "data": str(data), "output": f"{scratch}/run", "result": str(result)}
        done = subprocess.run([sys.executable, __file__, "--task", json.dumps(task)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{task['trainer']} failed:\n{done.stderr[-3000:]}")
        found = json.loads(result.read_text())
    tokens = sum(len(row["input_ids"]) for row in rows[task["batch"] : task["batch"] * task["steps"]])
    return tokens / sum(found["seconds"][1:]), found["loss"]


def compare(method: str, options: argparse.Namespace, rows: list[dict[str, list[int]]]) -> bool:
    task = {"model": options.model, "precision": options.precision, "method": method, "steps": options.steps}
    task["batch"] = BATCH
    best = options.trl
    if best is None:
        sweep = {
            name: measure({**task, "trainer": "trl", "settings": name, "steps": 2, "batch": SWEEP_BATCH}, rows)[0]
            for name in TRL_SETTINGS
        }
        print(f"{method}: TRL's settings: " + "; ".join(f"{name}: {speed:.0f}" for name, speed in sweep.items()))
        best = max(sweep, key=sweep.__getitem__)
    speeds: dict[str, list[float]] = {"truetune": [], "trl": []}
    gap = 0.0
    for _ in range(options.rounds):
        losses = []
        for trainer, found in speeds.items():
            speed, loss = measure({**task, "trainer": trainer, "settings": best}, rows)
            found.append(speed)
            losses.append(loss)
        gap = max(gap, *(abs(ours / theirs - 1) for ours, theirs in zip(*losses, strict=True)))
    ours, theirs = (statistics.median(found) for found in speeds.values())
    ratios = ", ".join(f"{a / b:.2f}" for a, b in zip(*speeds.values(), strict=True))
    print(
        f"{method}: truetune {ours:.0f} tokens/s, TRL ({best}) {theirs:.0f}: {ours / theirs:.2f} times "
        f"(rounds: {ratios}). Losses differ by at most {gap:.1e}.",
        flush=True,
    )
    return gap <= LOSS_TOLERANCE * (1 if options.precision == "fp32" else 20)


def main() -> None:
    if sys.argv[1:2] == ["--task"]:
        task = json.loads(sys.argv[2])
        result = run_trl(task) if task["trainer"] == "trl" else run_truetune(task)
        Path(task["result"]).write_text(json.dumps(result))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--methods", nargs="+", choices=list(LR), default=list(LR))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", choices=list(TRL_SETTINGS), help="use these settings instead of the sweep's best")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first is warm-up")
    rows = tokenise(options.data, options.model, BATCH * options.steps)
    agreed = [compare(method, options, rows) for method in options.methods]
    if not all(agreed):
        sys.exit("The losses disagree, so the two did not do the same work.")


if __name__ == "__main__":
    main()
