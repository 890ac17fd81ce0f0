"""Tiny random models whose dimensions all differ, a tokenizer for them, and data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 331
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 5,
    "long_factor": [4.0] * 5,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "llama": {**_DECODER, "head_dim": 8, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "head_dim": 16},
    "gpt2": {"n_embd": 40, "n_inner": 56, "n_layer": 2, "n_head": 4, "n_positions": 256}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": {**_DECODER, "head_dim": 8, "sliding_window": 6, "query_pre_attn_scalar": 5}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5, "tie_word_embeddings": True},
    "granite": {**_DECODER, "embedding_multiplier": 3.0, "logits_scaling": 1.7}
    | {"residual_multiplier": 0.6, "attention_multiplier": 0.2},
    # Its convolutions run across the boundaries of packed samples.
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {**_DECODER, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "head_dim": 8, "sliding_window": 20},
    "mixtral": {**_DECODER, "head_dim": 8, "num_local_experts": 5, "num_experts_per_tok": 2},
    # Its dense layer and its shared expert have the names of its routed experts' projections.
    "qwen2_moe": {**_DECODER, "num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 32},
    "rwkv": {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "rescale_every": 2},
    # Its blocks use the weights of modules that they never call.
    "jamba": {**_DECODER, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3, "mamba_d_state": 6}
    | {"use_mamba_kernels": False},
    # Like its published checkpoints, it asks for kernels that may not be installed.
    "granitemoehybrid": {**_DECODER, "layer_types": ["mamba", "attention"], "num_local_experts": 0}
    | {"shared_intermediate_size": 56, "mamba_n_heads": 10, "mamba_d_state": 6, "mamba_chunk_size": 16},
    "mamba": {"hidden_size": 40, "state_size": 6, "num_hidden_layers": 2},
    "gemma4_text": {**_DECODER, "head_dim": 8, "global_head_dim": 16, "sliding_window": 6}
    | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
    "xglm": {"d_model": 40, "ffn_dim": 56, "num_layers": 2, "attention_heads": 4, "pad_token_id": 0}
    | {"dropout": 0.0, "attention_dropout": 0.0, "max_position_embeddings": 256},
    "gpt_oss": {**_DECODER, "head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6},
    "phi": _DECODER | {"partial_rotary_factor": 0.4},  # a bias in the head
    "phi3": {**_DECODER, "original_max_position_embeddings": 32, "rope_parameters": _LONGROPE},
    "llama4_text": {**_DECODER, "head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 3}
    | {"attention_chunk_size": 10, "no_rope_layers": [1, 0], "floor_scale": 1000},
    "qwen3_moe": {**_DECODER, "head_dim": 16, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "deepseek_v3": {**_DECODER, "num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 12, "v_head_dim": 10}
    | {"qk_rope_head_dim": 6, "qk_nope_head_dim": 8, "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 2}
    | {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 24},
    "bert": {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4},
}


def build(kind, seed=0, **changes):
    """Return a tiny model whose every parameter is random and large enough to matter, norms and biases too."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **{**_COMMON, **CONFIGS[kind], **changes}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    return model


def tokenizer(template=CHATML, eos="<|im_end|>", controls=(), **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300 + len(controls),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", *controls],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        ["user\n", "assistant\n", "system\n", "\n\n", "it is\n\n", "what is it? it is the sum"] * 9, trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=eos, chat_template=template, **options
    )


def save(folder, kind, dtype=torch.float32, **changes):
    build(kind, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def token_rows(lengths, seed=0):
    """Return tokenised rows whose shares of targets differ widely."""
    rng = random.Random(seed)
    rows = []
    for length in lengths:
        ids = [rng.randrange(3, VOCABULARY - 1) for _ in range(length)]
        prompt = rng.randrange(1, length)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def related_rows(lengths, seed=0):
    """Return rows of which most share a prefix with an earlier one, targets or not. Some end in no target."""
    rng = random.Random(seed)
    rows = token_rows(lengths, seed)
    for number, row in enumerate(rows[1:], 1):
        earlier = max(rng.sample(rows[:number], min(2, number)), key=lambda other: len(other["input_ids"]))["input_ids"]
        ids = row["input_ids"]
        labels = row["labels"]
        common = round(min(len(ids), len(earlier)) * rng.choice([0, 0.3, 0.6, 0.8, 1]))
        ids[:common] = earlier[:common]
        labels[:] = [-100 if label == -100 else token for label, token in zip(labels, ids, strict=True)]
        if number % 3 == 0 and labels[-3:-2] not in ([], [-100]):
            labels[-2:] = [-100, -100]
    return rows


def chat(*texts):
    """Return a chat whose turns alternate, beginning with the user's."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def sums(count):
    return [chat(f"what is {n} + {n % 7}?", f"it is {n + n % 7}") for n in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
