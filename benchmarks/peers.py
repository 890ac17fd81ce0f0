"""The trainers that truetune is compared with. Each takes the keys of `runs.Task` and writes a line for each step."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Clock(TrainerCallback):
    def __init__(self, keys: dict[str, Any]) -> None:
        self._path = Path(keys["output"], "metrics.jsonl")
        self._path.parent.mkdir(exist_ok=True)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            with self._path.open("a") as file:
                print(json.dumps({"loss": logs["loss"], "seconds": time.perf_counter() - self._started}), file=file)


def rows(keys: dict[str, Any]) -> list[dict[str, list[int]]]:
    return [json.loads(line) for line in Path(keys["data.train"]).read_text().splitlines()]


def adapters(keys: dict[str, Any]) -> LoraConfig | None:
    rank = keys.get("lora.rank")
    return rank and LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def trl(keys: dict[str, Any]) -> None:
    """Activation checkpointing, which TRL has on by default, is off: it only ever costs time."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir=keys["output"],
        max_steps=keys["train.steps"],
        per_device_train_batch_size=keys["batch"],
        gradient_accumulation_steps=keys["train.batch_size"] // keys["batch"],
        padding_free=keys.get("padding_free", False),
        train_sampling_strategy="sequential",
        learning_rate=keys["optimizer.lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=keys["model.precision"] == "bf16",
        use_cpu=DEVICE == "cpu",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model, data = (
        AutoModelForCausalLM.from_pretrained(keys["model.name"], dtype=torch.float32),
        Dataset.from_list(rows(keys)),
    )
    trainer = SFTTrainer(model, config, train_dataset=data, peft_config=adapters(keys), callbacks=[Clock(keys)])
    for name, parameter in trainer.model.named_parameters():
        if ".lora_A." in name:  # the same starting point, so that later losses can be compared too
            from truetune.model.lora import initial_value

            plain_name = name.removeprefix("base_model.model.").replace(".default.", ".")
            parameter.data.copy_(initial_value(plain_name, parameter.shape, seed=0))
    trainer.train()


def plain(keys: dict[str, Any]) -> None:
    """Random weights, frozen ones in the compute type, and padded batches under autocast."""
    is_narrow, size, lora = keys["model.precision"] == "bf16", keys["train.batch_size"], adapters(keys)
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if lora and is_narrow else torch.float32
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(keys["model.name"]), dtype=dtype)
    model = (get_peft_model(model, lora) if lora else model).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, clock, data = torch.optim.AdamW(trained, keys["optimizer.lr"], fused=True), Clock(keys), rows(keys)
    for first in range(0, keys["train.steps"] * size, size):
        clock.on_step_begin()
        step, total = data[first : first + size], 0.0
        targets = sum(label != -100 for row in step for label in row["labels"][1:])
        for start in range(0, size, keys["batch"]):
            batch = {
                key: torch.nn.utils.rnn.pad_sequence(
                    [torch.tensor(row[key]) for row in step[start : start + keys["batch"]]], True, filler
                ).to(DEVICE)
                for key, filler in (("input_ids", 0), ("labels", -100))
            }
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_narrow):
                loss = model(**batch, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_log(logs={"loss": float(total)})


if __name__ == "__main__":
    {"trl": trl, "plain": plain}[sys.argv[1]](json.loads(sys.argv[2]))
