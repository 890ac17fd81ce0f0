"""Writes the runs that later releases have to open. Run it once for each new format, and never again for an old one.

python -m tests.stored.make tests/stored/format-N
"""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

from tests.support import live, tiny
from truetune.stages import locator
from truetune.training import runner

SIZE = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
KEYS = {
    "data__validation": "held.jsonl",
    "train__steps": 4,
    "train__batch_size": 2,
    "train__validate_every": 1,
    "optimizer": {"lr": 0.01, "eps": 1e-4, "schedule": "constant"},
}
SCORED = {"lora__rank": 2, "evaluate": {"metrics": ["f1"], "max_tokens": 4}, "export__step": "best"}


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    tiny.save(Path("model"), "llama", **SIZE)
    tiny.write_jsonl(Path("chats.jsonl"), [tiny.chat(f"{n}?", "it is") for n in range(5)])
    tiny.write_jsonl(Path("held.jsonl"), [tiny.chat(f"{n}?", "it is") for n in range(5, 7)])
    locate = locator.locate
    with (
        # A relative name for the base model, so that the runs open wherever they are.
        mock.patch.object(locator, "locate", lambda name, *others: replace(locate(name, *others), name=name)),
        mock.patch.object(runner, "Path", mock.Mock(cwd=lambda: "/home/user/project")),
    ):
        live.train(live.recipe("model", "chats.jsonl", output="finished-lora", **SCORED, **KEYS))
        live.train_until(live.recipe("model", "chats.jsonl", output="stopped-full", **KEYS), 2)
        whole = live.train(live.recipe("model", "chats.jsonl", output="whole", **KEYS))
    Path("losses.json").write_text(json.dumps([line["loss"] for line in whole.metrics if "loss" in line]))
    shutil.rmtree(whole.path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
