"""A tiny random model of every causal-LM type in transformers."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 512
MAX_PARAMETERS = 30_000_000
LAYERS = 4  # the same as in _SIZES

# value -> config fields that take it. A field whose default is None or 0 (derived, or off) is left alone...
_SIZES = {
    1: """n_group topk_group num_expert_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace
        num_dense_layers n_shared_experts num_shared_experts moe_num_shared_experts""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk moe_top_k top_k_experts index_n_heads index_num_heads indexer_n_heads""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers num_blocks depth""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size
        sliding_window sliding_window_size attention_window_size attention_chunk_size window_size adapter_rank""",
    16: """head_dim d_head dim_head kv_channels v_head_dim swa_head_dim index_head_dim indexer_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size mamba_head_dim kv_lora_rank
        hidden_size_per_layer_input laurel_rank hc_lowrank router_hidden_size query_pre_attn_scalar""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank
        o_lora_rank shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim input_embedding_size
        output_embedding_size word_embed_proj_dim pronunciation_embed_dim shape_embed_dim out_hidden_size""",
    128: """intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_inner dff dim_ff mamba_d_ssm
        feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size prefix_dense_intermediate_size""",
}
SIZES = {name: value for value, names in _SIZES.items() for name in names.split()}
# ...except these, which are always set.
ALWAYS = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"}
PATTERNS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")

# What a head does to its logits. Many defaults are neutral, and real checkpoints are not.
_KNOBS = dict.fromkeys(("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"), 2.5) | dict.fromkeys(
    ("logits_scaling", "logit_scale", "lm_head_multiplier", "logits_mup_width_multiplier"), 1.7
)

HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_BLT = {"hidden_size_global": 64, "intermediate_size": 128}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": LAYERS}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 128, "encoder_config": _BLT, "decoder_config": _BLT},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [3, 3, 2]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v4": {"num_key_value_heads": 1, "partial_rotary_factor": 0.5, "o_groups": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS, "attention_head_size": 16},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _needed_sub_configs(cls):
    """Return the class of each sub-config that a model cannot do without, by its name."""
    if not hasattr(cls, "sub_configs_defaults"):  # transformers 5.17 does not say which are optional
        return {name: sub for name, sub in cls.sub_configs.items() if dataclasses.is_dataclass(sub)}
    return {
        name: spec.config_class if dataclasses.is_dataclass(spec.config_class) else CONFIG_MAPPING[spec.model_type]
        for name, spec in cls.sub_configs_defaults.items()
        if not spec.optional or name == "text_config"
    }


def _shrink(cls, vocab_size, overrides):
    """Return the constructor arguments for a small instance of the config class `cls`."""
    defaults = {f.name: f.default for f in dataclasses.fields(cls)}
    kwargs = {k: SIZES[k] for k, v in defaults.items() if k in SIZES and (v or k in ALWAYS)}
    for name, default in defaults.items():
        if name in ("vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size", "unpadded_vocab_size"):
            kwargs[name] = vocab_size if default else default
        elif name.endswith(("_token_id", "_token_index")) and isinstance(default, int) and default >= vocab_size:
            kwargs[name] = vocab_size - 1 - len(kwargs) % 64  # placeholder tokens sit in the top 64 ids
        elif ("drop" in name or "jitter" in name) and isinstance(default, float):
            kwargs[name] = 0.0
        elif name in _KNOBS:
            kwargs[name] = _KNOBS[name]
    if "vocab_size" in defaults:
        kwargs.update(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    if "is_decoder" in defaults:
        kwargs["is_decoder"] = True
    if "kv_lora_rank" in defaults:  # latent attention has one KV head per query head
        kwargs.pop("head_dim", None)
        kwargs["num_key_value_heads"] = 4
    for name, sub in _needed_sub_configs(cls).items():
        sub_overrides = {**OVERRIDES.get(sub.model_type, {}), **overrides.get(name, {})}
        kwargs[name] = _shrink(sub, vocab_size, sub_overrides)
    full = cls() if any(name in defaults and name not in overrides for name in PATTERNS) else None
    for name in PATTERNS:  # keep every kind of layer that the full-size model has
        if name not in defaults:
            continue
        if kinds := list(dict.fromkeys(getattr(full, name, None) or [])):
            kwargs[name] = (
                (kinds * LAYERS)[:LAYERS] if name != "mlp_layer_types" else (kinds + kinds[-1:] * LAYERS)[:LAYERS]
            )
    nested = getattr(cls, "sub_configs_defaults", cls.sub_configs)
    kwargs.update({k: v for k, v in overrides.items() if k not in nested})
    return kwargs


def tiny_config(kind):
    cls = CONFIG_MAPPING[kind]
    return cls(**_shrink(cls, VOCABULARY, OVERRIDES.get(kind, {})))


def build(kind):
    """Return a tiny fp32 model. Every parameter is perturbed, so that no zero or one hides a wrong gradient."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny_config(kind)).num_parameters()
    assert size <= MAX_PARAMETERS, f"{kind} still has {size:,} parameters"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def save(kind, folder):
    """Save a tiny model, or only its config if it cannot be built. Return whether it is a mixture of experts."""
    try:
        model = build(kind)
    except (ImportError, AttributeError):
        tiny_config(kind).save_pretrained(folder)
        return False
    model.save_pretrained(folder)
    return any("experts." in name for name, _ in model.named_parameters())
