"""Tokenised samples for the benchmarks, in a fixed random order, as a run with the default shuffle meets them."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, list[int]]
SYSTEM_TOKENS = 400
QUESTION_TOKENS = 20
ANSWER_TOKENS = 40


def gsm8k(folder: Path, tokenizer: Any) -> Iterator[Row]:
    for record in _shuffled(_problems(folder)):
        yield _chat(tokenizer, record["question"], record["answer"])


def xquad(folder: Path, tokenizer: Any) -> Iterator[Row]:
    pairs = [(paragraph["context"], asked) for paragraph in _paragraphs(folder) for asked in paragraph["qas"]]
    for context, asked in _shuffled(pairs):
        yield _chat(tokenizer, f"{context}\n\n{asked['question']}", asked["answers"][0]["text"])


def shared(folder: Path, tokenizer: Any) -> Iterator[Row]:
    """Yield samples that share a system prompt of prose, followed by the start of a problem and of its solution."""
    system = tokenizer.encode(" ".join(paragraph["context"] for paragraph in _paragraphs(folder)[:8]))[:SYSTEM_TOKENS]
    for record in _shuffled(_problems(folder)):
        question, answer = (tokenizer.encode(record[key]) for key in ("question", "answer"))
        if len(question) >= QUESTION_TOKENS and len(answer) >= ANSWER_TOKENS:
            yield _row(system + question[:QUESTION_TOKENS], answer[:ANSWER_TOKENS])


WORKLOADS = {"gsm8k": gsm8k, "xquad": xquad, "shared": shared}


def load(name: str, folder: Path, model: str, samples: int) -> list[Row]:
    from transformers import AutoTokenizer

    rows = [
        row
        for _, row in zip(range(samples), WORKLOADS[name](folder, AutoTokenizer.from_pretrained(model)), strict=False)
    ]
    if len(rows) < samples:
        sys.exit(f"{name} has {len(rows)} samples, and {samples} are needed.")
    return rows


def _problems(folder: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in (folder / "gsm8k-test.jsonl").read_text().splitlines()]


def _paragraphs(folder: Path) -> list[dict[str, Any]]:
    articles = json.loads((folder / "xquad.en.json").read_text())["data"]
    return [paragraph for article in articles for paragraph in article["paragraphs"]]


def _shuffled(records: list[Any]) -> list[Any]:
    return random.Random(0).sample(records, len(records))


def _chat(tokenizer: Any, question: str, answer: str) -> Row:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return _row(prompt, [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id])


def _row(prompt: list[int], reply: list[int]) -> Row:
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
