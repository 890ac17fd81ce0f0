"""The shapes of published models, and the cards that they are simulated on. Imports no torch."""

from typing import Any, NamedTuple

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LLAMA_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_1B = _LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
GEMMA_2_2B = {
    "model_type": "gemma2",
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


class Case(NamedTuple):
    title: str
    config: dict[str, Any]
    is_lora: bool
    card: str


# The slowest come first, so that the workers end together.
CASES = {
    "gpt-oss-20b-lora-h100": Case("gpt-oss-20b, LoRA", GPT_OSS_20B, True, "h100"),
    "llama-8b-lora-4090": Case("Llama 3 8B, LoRA", LLAMA_8B, True, "4090"),
    "llama-8b-lora-h100": Case("Llama 3 8B, LoRA", LLAMA_8B, True, "h100"),
    "gemma-2b-lora-4090": Case("Gemma 2 2B, LoRA", GEMMA_2_2B, True, "4090"),
    "llama-1b-lora-t4": Case("Llama 3.2 1B, LoRA", LLAMA_1B, True, "t4"),
    "llama-1b-full-4090": Case("Llama 3.2 1B, full", LLAMA_1B, False, "4090"),
}
