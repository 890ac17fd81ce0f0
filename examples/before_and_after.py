"""Answers a prompt without and with an exported adapter, using only transformers and peft.

python examples/before_and_after.py EXPORT PROMPT
"""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig, logging


def main(export: str, prompt: str) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(export)
    model = AutoPeftModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    settings = GenerationConfig.from_pretrained(export, do_sample=False, max_new_tokens=60)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        tokens = model.generate(**inputs, generation_config=settings)[0, inputs["input_ids"].shape[1] :]
        return repr(tokenizer.decode(tokens, skip_special_tokens=True))

    print(f"\nPrompt  {prompt!r}")
    with model.disable_adapter():
        print(f"Before  {answer()}")
    print(f"After   {answer()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
