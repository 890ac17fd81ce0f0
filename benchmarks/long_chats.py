"""Measures the processor time that one long chat takes to prepare under stock templates.

    python benchmarks/long_chats.py

It needs trl for its templates, and downloads the tokenizer of SmolLM2.
"""

import importlib.util
import re
import time
from pathlib import Path

from transformers import AutoTokenizer

from truetune.data.chat.messages import Chat, Message, reply
from truetune.data.read.record import RowError
from truetune.data.render import Renderer
from truetune.recipe.schema import Data

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The lengths to try, in turns. The last is about the longest that the limits allow.
LENGTHS = {"smollm2": (200, 600, 2000), "qwen3": (200, 600), "mistral_large_4": (200, 280), "gemma4": (100, 110)}
CONTROL_TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|</?s>|\[/?[A-Z_]+\]")


def long_chat(turns: int) -> Chat:
    exchanges = [(Message("user", f"what is {n} + {n % 7}?"), reply(f"it is {n + n % 7}")) for n in range(turns)]
    return Chat(tuple(message for exchange in exchanges for message in exchange))


def main() -> None:
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "This benchmark needs trl."
    for name, lengths in LENGTHS.items():
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, chat_template=template)
        tokenizer.add_tokens(CONTROL_TOKEN.findall(template), special_tokens=True)
        renderer = Renderer(Data(train="unused"), tokenizer, [tokenizer.eos_token_id])
        renderer.render_all([long_chat(10)])
        for turns in lengths:
            start = time.process_time()
            (result,) = renderer.render_all([long_chat(turns)])
            outcome = result if isinstance(result, RowError) else f"samples: {len(result[0])}"
            print(f"{name}, {turns} turns: {time.process_time() - start:.2f} s ({outcome})", flush=True)


if __name__ == "__main__":
    main()
