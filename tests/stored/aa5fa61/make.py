"""Wrote the runs in this folder with the code of commit aa5fa61. It imports that commit's names, not today's.

mkdir /tmp/aa5fa61 && git archive aa5fa61 | tar -x -C /tmp/aa5fa61
PYTHONPATH=/tmp/aa5fa61/src:/tmp/aa5fa61 python tests/stored/aa5fa61/make.py /tmp/stored
"""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from tests.support import live, tiny, vision
from truetune.recipe.schema import updated
from truetune.training import finish, job

SYSTEM = "Answer with the sum."
SIZE = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
}
ENCODER_SIZE = {"hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 2}
# Six steps cross the end of an epoch, and each has another rate. The large eps keeps Adam from amplifying rounding.
COMMON = {
    "train__steps": 6,
    "train__batch_size": 2,
    "train__validate_every": 3,
    "optimizer__lr": 0.01,
    "optimizer__eps": 1e-4,
    "optimizer__warmup_steps": 1,
    "optimizer__weight_decay": 0.1,
    "checkpoint__keep": 1,
    "report__answers": 1,
}
KINDS = {
    "full": ("llama-bf16", "text", {}),
    "lora": ("llama-bf16", "text", {"lora__rank": 2}),
    "own-base": ("llama-bf16", "text", {"lora__rank": 2, "model__init": "random"}),
    "images": ("llava", "images", {"lora__rank": 2}),
    "experts": ("mixtral", "text", {"lora__rank": 2}),
}


def save_models():
    tiny.save(Path("llama-bf16"), "llama", torch.bfloat16, **SIZE)
    with mock.patch.dict(vision._TEXT, SIZE), mock.patch.dict(vision._SQUARE, ENCODER_SIZE):
        vision.save(Path("llava"), "llava")

    # Two experts always score alike, so the run has ties to record.
    mixtral = tiny.build("mixtral", **SIZE, num_local_experts=3)
    router = mixtral.model.layers[0].mlp.gate.weight.data
    router[1] = router[0]
    mixtral.save_pretrained("mixtral")
    tiny.tokenizer().save_pretrained("mixtral")


def save_data():
    Path("images").mkdir()
    Path("text").mkdir()
    _, with_images = vision.chats(Path("images"), (1, 0, 2, 0, 1, 0, 1, 0, 1))
    # The images get the encoder's size. transformers resizes in another way where torchvision is installed.
    for seed, path in enumerate(sorted(Path("images").glob("*.png"))):
        vision.image(seed, (16, 16)).save(path)
    # A run records its outputs on the first sample and the longest. One sample that is both halves those files.
    without_images = [tiny.chat("what is 100 + 200?", "it is 300"), *tiny.sums(8)]
    system = {"role": "system", "content": [{"type": "text", "text": SYSTEM}]}
    for folder, rows in (("text", without_images), ("images", with_images)):
        rows = [{"messages": [system, *row["messages"]]} for row in rows]
        tiny.write_jsonl(Path(folder, "chats.jsonl"), rows[:7])
        tiny.write_jsonl(Path(folder, "validation.jsonl"), rows[7:])


def recipe(state, kind):
    model, data, keys = KINDS[kind]
    keys = {"output": f"{state}-{kind}", "data__validation": f"{data}/validation.jsonl", **COMMON, **keys}
    return live.recipe(model, f"{data}/chats.jsonl", **keys)


def save_runs(kind):
    """Write the finished and the stopped run, and return the metrics of the uninterrupted run."""
    run = live.train(recipe("finished", kind))
    metrics = run.metrics
    if kind == "full":
        live.train(updated(run.recipe, {"train.steps": 8}), accept_changes=True)
    if kind == "lora":  # finished-experts is such a run too
        shutil.rmtree(run.path)
    if kind != "experts":  # another CPU may break its ties the other way while training
        live.train_until(recipe("stopped", kind), 2)
    return metrics


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    save_models()
    save_data()
    locate, adapter_base = job.locate, finish.adapter_base

    def relative_base(planned):
        name, revision = adapter_base(planned)
        return os.path.relpath(name), revision

    # Base models get relative names, so that the runs open wherever they are.
    with (
        mock.patch.object(job, "locate", lambda name, _: replace(locate(name), name=name)),
        mock.patch.object(finish, "adapter_base", relative_base),
    ):
        metrics = {kind: save_runs(kind) for kind in KINDS}
    Path("uninterrupted.json").write_text(json.dumps(metrics, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
