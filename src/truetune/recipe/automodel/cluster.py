"""`distributed`, `dist_env`, `compile`, `checkpoint` and `ci`: where a run goes, and what it leaves."""

import os
import re
from typing import Any

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.ledger import VARIABLE, Keys
from truetune.recipe.automodel.model import TYPES
from truetune.recipe.automodel.targets import kind_of

ROBUSTNESS = "checkpoint_robustness"
_AXES = {"tp_size": "tensor", "pp_size": "pipeline", "cp_size": "context", "ep_size": "expert"}
_AXES |= {"dp_replicate_size": "replicas"}
_RECOMPUTING = {True: True, False: False, "full": True, "selective": True}
_INTERLEAVED = re.compile("interleaved|looped|zbv|dualpipe|v_schedule", re.IGNORECASE)
_TUNING = (
    *("defer_fsdp_grad_sync", "activation_checkpointing_scope", "tp_plan", "offload_policy", "autocast_dtype", "moe"),
    *("enable_async_tensor_parallel", "enable_compile", "enable_fsdp2_prefetch", "patch_is_packed_sequence"),
    *("fsdp2_backward_prefetch_depth", "fsdp2_forward_prefetch_depth", "backend", "find_unused_parameters"),
    "use_hf_tp_plan",
)
_SAVING = (
    *("model_save_format", "save_consolidated", "is_async", "best_metric_key", "v4_compatible", "model_cache_dir"),
    *("single_rank_consolidation", "staging_dir", "wait_for_staging", "cpu_offload", "consolidation_timeout_minutes"),
)


def translate_layout(top: Keys) -> None:
    keys, environment, compiler = (top.section(name) for name in ("distributed", "dist_env", "compile"))
    environment.put("parallel.timeout_seconds", 60 * environment.take("timeout_minutes", float, 1), "timeout_minutes")
    environment.ignore("GPUs use NCCL, and CPUs gloo", "backend")
    compiler.put("train.compile", compiler.take("enabled", bool), "enabled")
    compiler.ignore_rest(reasons.KERNELS)
    if kind_of(keys, "distributed") is None:
        return
    sizes = {axis: keys.count(name, 1, least=0) or 1 for name, axis in _AXES.items()}
    for name, axis in _AXES.items():
        keys.put(f"parallel.{axis}", sizes[axis] if sizes[axis] > 1 else None, name)
    if keys.choice("strategy", {"fsdp2": False, "ddp": True, "megatron_fsdp": True}):
        keys.ignore(reasons.LAYOUT, "strategy")
    if keys.count("dp_size", least=0):
        keys.ignore("data parallelism takes the ranks that are left", "dp_size")
    if keys.take("sequence_parallel", bool):
        keys.put("parallel.sequence", sizes["tensor"] > 1 or None, "sequence_parallel")
        keys.ignore("tp_size is 1", *["sequence_parallel"] * (sizes["tensor"] == 1))
    recomputes = keys.choice("activation_checkpointing", _RECOMPUTING)
    keys.put("train.activation_checkpointing", recomputes, "activation_checkpointing")
    keys.put("parallel.reshard_after_forward", keys.take("reshard_after_forward", bool), "reshard_after_forward")
    keys.ignore(reasons.LAYOUT, *_TUNING)
    if sizes["pipeline"] == 1:
        keys.ignore(reasons.UNREAD, "pipeline")
    else:
        _pipeline(keys.section("pipeline"))
    if kind_of(policy := keys.section("mp_policy"), "mp_policy"):
        policy.put("model.precision", policy.choice("param_dtype", TYPES), "param_dtype")
        policy.ignore("gradients are always summed in fp32", "reduce_dtype", "output_dtype", "cast_forward_inputs")


def _pipeline(keys: Keys) -> None:
    is_interleaved = _INTERLEAVED.search(keys.take("pp_schedule", str, ""))
    keys.put("parallel.virtual_stages", 2 if is_interleaved else None, "pp_schedule")
    if pack := keys.ledger.values.get("train.pack_tokens"):
        keys.put("train.micro_batch_tokens", pack * keys.count("pp_microbatch_size", 1), "pp_microbatch_size")
    if keys.take("scale_grads_in_schedule", bool):
        keys.ledger.differ(f"{keys.name}.scale_grads_in_schedule would divide gradients twice, and is not followed.")
    keys.ignore_rest(reasons.LAYOUT)


def translate_checkpoint(keys: Keys) -> bool:
    """Whether the recipe saves checkpoints."""
    keys.put("output", keys.take("checkpoint_dir", str, "checkpoints/"), "checkpoint_dir")
    keys.ignore(reasons.SAVING, *_SAVING)
    keys.ignore("a quantised base is always dequantised", "dequantize_base_checkpoint")
    if not keys.take("enabled", bool, True):
        keys.ledger.differ("checkpoint.enabled is false, but a run still saves from time to time, and exports.")
        keys.ignore(reasons.UNREAD, "restore_from", "max_recent_checkpoints")
        return False
    keys.put("checkpoint.keep", kept := keys.count("max_recent_checkpoints"), "max_recent_checkpoints")
    if kept is None:
        keys.ledger.differ("The two newest checkpoints are kept, unless checkpoint.max_recent_checkpoints is set.")
    if keys.take("restore_from", str, "LATEST").upper() != "LATEST":
        keys.refuse(
            "restore_from",
            "names a checkpoint, but truetune resumes only from the newest in its own run folder. To go on from "
            "Automodel's weights, name their consolidated folder as the model",
        )
    return True


def translate_ci(keys: Keys) -> None:
    keys.put("slurm.nodes", keys.count("nodes"), "nodes")
    keys.put("slurm.ranks_per_node", keys.count("nproc_per_node"), "nproc_per_node")
    keys.put("slurm.time", keys.take("time", str), "time")
    variables = keys.section("env_vars")
    keys.put("env", {name: _variable(variables.as_written(name)) for name in variables.unread()} or None, "env_vars")
    check = keys.section(ROBUSTNESS)
    check.put("rehearsal.reload_tensor", check.count("cross_tp_size", least=0) or None, "cross_tp_size")
    for name in check.unread():
        is_override = "." in name or check.is_section(name)
        check.ignore("only `truetune rehearse` of this file applies them" if is_override else reasons.LIMITS, name)
    keys.ignore_rest(reasons.ELSEWHERE)


def _variable(value: Any) -> Any:
    """A reference stays one, so that no secret is stored with the run."""

    def reference(match: re.Match[str]) -> str:
        name = match["bare"] or match["name"]
        return f"${{{name}}}" if name in os.environ or match["default"] is None else match["default"].strip()

    return VARIABLE.sub(reference, value) if isinstance(value, str) else value
