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
from truetune.training import job

SIZE = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
KEYS = {"train": {"steps": 4, "batch_size": 2}, "optimizer": {"lr": 0.01, "eps": 1e-4, "schedule": "constant"}}


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    tiny.save(Path("model"), "llama", **SIZE)
    tiny.write_jsonl(Path("chats.jsonl"), [tiny.chat(f"{n}?", "it is") for n in range(5)])
    locate = job.locate
    # A relative name for the base model, so that the runs open wherever they are.
    with mock.patch.object(job, "locate", lambda name, _: replace(locate(name), name=name)):
        live.train(live.recipe("model", "chats.jsonl", output="finished-lora", lora__rank=2, **KEYS))
        live.train_until(live.recipe("model", "chats.jsonl", output="stopped-full", **KEYS), 2)
        whole = live.train(live.recipe("model", "chats.jsonl", output="whole", **KEYS))
    Path("losses.json").write_text(json.dumps([line["loss"] for line in whole.metrics]))
    shutil.rmtree(whole.path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
