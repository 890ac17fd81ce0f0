"""Translating Automodel's `loss_fn`, `optimizer`, `lr_scheduler` and `clip_grad_norm` sections."""

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.targets import kind_of
from truetune.recipe.automodel.translation import SectionReader

_SCHEDULES = {name: name for name in ("cosine", "linear", "constant", "wsd")} | {"inverse-square-root": "inverse_sqrt"}
_STATE_DTYPE_KEYS = (
    "master_weights",
    "master_weight_dtype",
    "exp_avg_dtype",
    "exp_avg_sq_dtype",
    "store_param_remainders",
)


def translate_optimizer(top: SectionReader) -> None:
    """Translate the loss, the gradient clipping, the optimizer and its schedule."""
    _translate_loss(top.section("loss_fn"))
    clip = top.section("clip_grad_norm")
    clip.put("optimizer.clip_norm", clip.get("max_norm", float, 1.0), "max_norm")
    clip.ignore(reasons.KERNELS, "backend")
    keys = top.section("optimizer")
    schedule = top.section("lr_scheduler")
    kind = kind_of(keys, "adam", "adamw", "fused_adam", is_required=True)
    if kind is None:
        schedule.mark_all_read()
        return
    is_decoupled = kind == "adamw" or keys.get("decoupled_weight_decay", bool, False)
    if kind == "fused_adam":
        is_decoupled = keys.get("adam_w_mode", bool, True)
        keys.require_off("bias_correction", "Adam without bias correction", True)
        keys.ignore("master weights and moments are always fp32", *_STATE_DTYPE_KEYS)
    keys.put("optimizer.name", "adamw" if is_decoupled else "adam", "_target_")
    lr = keys.get("lr", float, 1e-3)
    keys.put("optimizer.lr", lr, "lr")
    keys.put("optimizer.betas", keys.get("betas", list), "betas")
    keys.put("optimizer.eps", keys.get("eps", float), "eps")
    weight_decay = keys.get("weight_decay", float, 0.01 if kind == "adamw" else 0.0)
    keys.put("optimizer.weight_decay", weight_decay, "weight_decay")
    keys.require_off("amsgrad", "AMSGrad")
    keys.require_off("maximize", "maximising the loss")
    keys.ignore(reasons.KERNELS, "foreach", "fused", "capturable")
    if top.is_section("lr_scheduler"):
        _translate_schedule(schedule, lr, weight_decay)
    else:
        top.put("optimizer.schedule", "constant", "lr_scheduler")
        top.put("optimizer.warmup_steps", 0, "lr_scheduler")


def _translate_schedule(keys: SectionReader, lr: float, weight_decay: float) -> None:
    """Translate `lr_scheduler`. Its defaults depend on the optimizer's `lr` and `weight_decay`."""

    def fraction_of_lr(factor: float) -> float:
        return float(f"{lr * factor:.12g}")  # rounded, so that the stored recipe has no floating-point noise

    keys.put("optimizer.lr", keys.get("max_lr", float), "max_lr")
    style = keys.choice("lr_decay_style", _SCHEDULES, "cosine")
    keys.put("optimizer.schedule", style, "lr_decay_style")
    warmup = keys.count("lr_warmup_steps", least=0)
    keys.put("optimizer.warmup_steps", 1000 if warmup is None else warmup, "lr_warmup_steps")
    keys.put("optimizer.warmup_fraction", 0.1 if warmup is None else None, "lr_warmup_steps")
    keys.put("optimizer.start_lr", keys.get("init_lr", float, fraction_of_lr(0.1)), "init_lr")
    if style == "constant":
        keys.ignore("the schedule is constant", "min_lr", "lr_decay_steps")
    else:
        keys.put("optimizer.min_lr", keys.get("min_lr", float, fraction_of_lr(0.01)), "min_lr")
        keys.put("optimizer.decay_steps", keys.count("lr_decay_steps"), "lr_decay_steps")
    if style != "wsd":
        keys.ignore("the schedule is not WSD", "wsd_decay_steps", "lr_wsd_decay_style")
    else:
        cooldown = keys.count("wsd_decay_steps")
        keys.put("optimizer.cooldown_steps", cooldown, "wsd_decay_steps")
        keys.require_off("lr_wsd_decay_style", "a final decay that is not linear", "linear")
        if cooldown is None:
            keys.refuse("wsd_decay_steps", "is required for WSD")

    start_decay = keys.get("start_wd", float, weight_decay)
    end_decay = keys.get("end_wd", float, weight_decay)
    if start_decay != end_decay:
        keys.refuse_feature("end_wd" if keys.has("end_wd") else "start_wd", "a weight decay that changes")
    keys.put("optimizer.weight_decay", end_decay if end_decay != weight_decay else None, "end_wd")
    keys.ignore("the weight decay is constant", "wd_incr_style", "wd_incr_steps")
    resuming = ("use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    keys.ignore("a resume with another schedule needs --accept-changes", *resuming)


def _translate_loss(keys: SectionReader) -> None:
    """Check that `loss_fn` is the ordinary cross-entropy, the only loss that can be translated."""
    if kind_of(keys, "loss"):
        keys.require_off("reduction", "a loss other than the mean over a step's targets", "sum")
        keys.require_off("ignore_index", "an ignore index other than -100", -100)
        keys.require_off("logit_softcapping", "a cap that is not the model's own", 0.0)
        keys.ignore(reasons.KERNELS, "chunk_len", "compile", "fp32_upcast", "tp_group")
