"""Writes the stand-ins that suite.yaml names."""

from pathlib import Path

import torch

from tests.support import tiny, uneven

FOLDER = Path("runs/stand-ins")

tiny.save(FOLDER / "llama", "llama")
tiny.save(FOLDER / "gpt_oss", "gpt_oss", torch.bfloat16, num_local_experts=4)
uneven.save(FOLDER / "uneven")
tiny.write_jsonl(FOLDER / "chats.jsonl", tiny.sums(24))
