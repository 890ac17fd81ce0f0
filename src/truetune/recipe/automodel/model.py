"""`model` and `peft`."""

import re

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.ledger import Keys
from truetune.recipe.automodel.targets import kind_of

NAME = "pretrained_model_name_or_path"
TYPES = {
    f"{prefix}{word}": kind
    for kind, words in {"bf16": ("bf16", "bfloat16"), "fp32": ("fp32", "float32", "float")}.items()
    for word in words
    for prefix in ("", "torch.")
}
_KERNELS = (
    *("attn_implementation", "_attn_implementation", "attn_implementation_new", "experts_implementation", "force_hf"),
    *("use_liger_kernel", "use_sdpa_patching", "sdpa_method", "use_cache", "output_hidden_states", "low_cpu_mem_usage"),
    *("kda_mode", "kda_unpad_inputs", "kda_use_fused_gate", "kda_use_qk_l2norm_in_kernel"),
)
_BACKEND = (
    *("attn", "linear", "rms_norm", "rope", "rope_fusion", "experts", "gate_precision", "compile_attn", "cuda_graph"),
    *("dispatcher", "dispatcher_num_sms", "dispatcher_share_token_dispatcher", "dispatcher_async_dispatch"),
    *("enable_deepep", "enable_hf_state_dict_adapter", "enable_fsdp_optimizations", "fake_gate_noise"),
    *("dsv4_sparse_attn", "dsv4_indexer", "dsv4_sinkhorn"),
)
_OF_LOGGING_IN = ("token", "hf_token", "use_auth_token")
_OF_LOADING = ("revision", "subfolder", "device_map", "variant", "gguf_file", "local_files_only")


def translate_model(model: Keys, has_adapter: bool) -> None:
    if (kind := kind_of(model, "pretrained", "from_config")) is None:
        return
    name, config = model.take(NAME, str), Keys({}, model.ledger)
    if model.is_section("config"):
        config = model.section("config")
        if kind_of(config, "config") is None:
            model.abandon()
            return
    described = config.take(NAME, str) if config else model.take("config", str)
    if name and described and name != described:
        model.refuse("config", f"is that of {described}, but the weights are those of {name}. Name one model in both")
    if not (name := name or described):
        model.refuse(NAME, "is required")
    model.put("model.name", name, NAME)
    if not model.take("load_base_model", bool, kind == "pretrained"):
        model.put("model.init", "random", "_target_")
    trusted = model.take("trust_remote_code", bool, config.take("trust_remote_code", bool))
    if trusted is None and str(name).startswith("nvidia/"):
        model.ledger.differ(
            f"Unlike Automodel, truetune runs code from {name} only if model.trust_remote_code is true."
        )
    model.put("model.trust_remote_code", trusted, "trust_remote_code")

    # A model that is loaded in fp32 has master weights there, and is computed in bf16 all the same.
    key = "dtype" if model.has("dtype") else "torch_dtype"
    loaded = model.choice(key, TYPES | {"auto": None})
    model.put("model.precision", "bf16" if loaded == "bf16" else None, key)
    model.put("export.dtype", "fp32" if loaded == "fp32" and not has_adapter else None, key)
    model.ignore("master weights and adapters are always fp32", *[key] * (loaded == "fp32" and has_adapter))
    _backend(model.section("backend"))
    # Automodel takes only the logits from a model of transformers, so that model's own balancing loss is not trained.
    if model.take("force_hf", bool) and not any(part.has("router_aux_loss_coef") for part in (model, config)):
        model.put("train.balancing_loss", 0.0, "force_hf")
    _predicting_ahead(model, config)
    config.ignore(reasons.UNREAD, "name_or_path")
    for section in (config, model):  # as in transformers, all else is a value of the config
        section.ignore(reasons.KERNELS, *_KERNELS)
        section.ignore("models are kept where HF_HUB_CACHE says", "cache_dir")
        for key in section.unread():
            if key == "router_aux_loss_coef":
                section.put("train.balancing_loss", section.take(key, float), key)
            elif key in ("quantization_config", "load_in_4bit", "load_in_8bit"):
                section.require_off(key, "training on quantised weights", None if "config" in key else False)
            elif key in _OF_LOGGING_IN:
                section.refuse(key, "would be stored with the run. Remove it, and set HF_TOKEN in your shell")
            elif key in _OF_LOADING:
                section.refuse(key, "is not supported. Download the model as you want it, and name its folder")
            else:
                model.ledger.values.setdefault("model.config", {})[key] = section.take(key)


def _backend(backend: Keys) -> None:
    if kind_of(backend, "backend"):
        backend.require_off("fake_balanced_gate", "a made-up routing in the place of the model's")
        backend.require_off("te_fp8", "FP8 training", None)
        if "fp8" in backend.take("experts", str, ""):
            backend.lacks("experts", "FP8 training")
        backend.ignore(reasons.KERNELS, *_BACKEND)


def _predicting_ahead(model: Keys, config: Keys) -> None:
    key = "num_nextn_predict_layers"
    layers, weight = model.take(key, int, config.take(key, int)), model.take("mtp_loss_scaling_factor", float)
    if layers != 0 and weight != 0 and (layers or weight):
        owner, name = (model, "mtp_loss_scaling_factor") if weight else (model if model.has(key) else config, key)
        owner.lacks(name, "a loss for multi-token prediction")
    for section in (model, config):
        section.ignore("no multi-token prediction is trained", key, "mtp_loss_scaling_factor", "mtp_use_repeated_layer")


def translate_peft(peft: Keys) -> None:
    if not peft or kind_of(peft, "lora") is None:
        return
    peft.put("lora.rank", peft.count("dim", 8), "dim")
    peft.put("lora.alpha", peft.take("alpha", float, 32.0), "alpha")
    side = peft.choice("dropout_position", {"pre": "input", "post": "output"}, "output")
    if rate := peft.take("dropout", float):
        peft.put("lora.dropout", rate, "dropout")
        peft.put("lora.dropout_on", side, "dropout_position")
    is_xavier = peft.take("lora_A_init", str, "xavier") == "xavier"
    peft.put("lora.init", "xavier" if is_xavier else "kaiming", "lora_A_init")
    peft.put("lora.expert_rank", "divided" if peft.take("moe_rank_scaling", bool) else None, "moe_rank_scaling")
    peft.require_off("use_dora", "DoRA")
    peft.ignore(reasons.KERNELS, "use_triton", "use_memory_efficient_lora", "lora_dtype")

    targets, excluded = peft.texts("target_modules"), peft.texts("exclude_modules")
    is_all = peft.take("match_all_linear", bool, False)
    if bool(targets) + bool(excluded) + is_all > 1:
        name = "target_modules" if targets else "exclude_modules"
        peft.refuse(name, "is not alone. Give one of target_modules, exclude_modules and match_all_linear")
    # Our `*` is every linear layer with the head, and no routed expert.
    patterns = ["*"] if is_all or excluded else _patterns(targets or ["*_proj"])
    exclusions = [_expression(pattern) for pattern in excluded]
    peft.put("lora.targets", patterns, "target_modules")
    peft.put("lora.exclude", exclusions or None, "exclude_modules")
    # In Automodel an exclusion may match nothing, and so may a target as long as another one matches.
    optional = [pattern for pattern in (*patterns, *exclusions) if pattern.startswith("^")]
    peft.put("lora.optional", optional or None, "target_modules")


def _patterns(patterns: list[str]) -> list[str]:
    """A single glob reads better than its regular expression, where it means the same."""
    is_glob = len(patterns) == 1 and re.fullmatch(r"\*\.?\w*proj", patterns[0])
    return patterns if is_glob else [_expression(pattern) for pattern in patterns]


def _expression(pattern: str) -> str:
    return "^" + re.sub(r"(?<!\.)\*", ".*", pattern).removeprefix("^").removesuffix("$") + "$"
