"""The trainers that truetune is compared with. Each takes the keys of `runs.Task` and writes a line for each step."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Clock(TrainerCallback):
    """A callback that writes each step's loss and seconds to metrics.jsonl."""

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
    if not rank:
        return None
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def trl(keys: dict[str, Any]) -> None:
    """Train with TRL's SFTTrainer. Its default activation checkpointing is off, since that only costs time."""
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
    model = AutoModelForCausalLM.from_pretrained(keys["model.name"], dtype=torch.float32)
    data = Dataset.from_list(rows(keys))
    trainer = SFTTrainer(model, config, train_dataset=data, peft_config=adapters(keys), callbacks=[Clock(keys)])
    for name, parameter in trainer.model.named_parameters():
        if ".lora_A." in name:  # the same starting point, so that later losses can be compared too
            from truetune.model.lora.lora import initial_value

            plain_name = name.removeprefix("base_model.model.").replace(".default.", ".")
            parameter.data.copy_(initial_value(plain_name, parameter.shape, seed=0))
    trainer.train()


if __name__ == "__main__":
    {"trl": trl}[sys.argv[1]](json.loads(sys.argv[2]))
