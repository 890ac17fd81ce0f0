"""Writes the stand-ins that suite.yaml names."""

import shutil
from pathlib import Path

import torch

from tests.support import tiny, uneven, vision

FOLDER = Path("runs/stand-ins")

shutil.rmtree(FOLDER, ignore_errors=True)
tiny.save(FOLDER / "llama", "llama")
tiny.save(FOLDER / "gpt_oss", "gpt_oss", torch.bfloat16, num_local_experts=4)
tiny.tokenizer().save_pretrained(uneven.save(FOLDER / "uneven"))
vision.chats(vision.save(FOLDER / "idefics3", "idefics3"))
tiny.write_jsonl(FOLDER / "chats.jsonl", tiny.sums(24))
