"""`loss_fn`, `optimizer`, `lr_scheduler` and `clip_grad_norm`."""

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.ledger import Keys
from truetune.recipe.automodel.targets import kind_of

_SCHEDULES = {name: name for name in ("cosine", "linear", "constant", "wsd")} | {"inverse-square-root": "inverse_sqrt"}
_STATE_TYPES = ("master_weights", "master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype", "store_param_remainders")


def translate_optimizer(top: Keys) -> None:
    _loss(top.section("loss_fn"))
    clip = top.section("clip_grad_norm")
    clip.put("optimizer.clip_norm", clip.take("max_norm", float, 1.0), "max_norm")
    clip.ignore(reasons.KERNELS, "backend")
    keys, schedule = top.section("optimizer"), top.section("lr_scheduler")
    if (kind := kind_of(keys, "adam", "adamw", "fused_adam", is_required=True)) is None:
        schedule.abandon()
        return
    is_decoupled = kind == "adamw" or keys.take("decoupled_weight_decay", bool, False)
    if kind == "fused_adam":
        is_decoupled = keys.take("adam_w_mode", bool, True)
        keys.require_off("bias_correction", "Adam without bias correction", True)
        keys.ignore("master weights and moments are always fp32", *_STATE_TYPES)
    keys.put("optimizer.name", "adamw" if is_decoupled else "adam", "_target_")
    keys.put("optimizer.lr", lr := keys.take("lr", float, 1e-3), "lr")
    keys.put("optimizer.betas", keys.take("betas", list), "betas")
    keys.put("optimizer.eps", keys.take("eps", float), "eps")
    keys.put(
        "optimizer.weight_decay", decay := keys.take("weight_decay", float, 0.01 * (kind == "adamw")), "weight_decay"
    )
    keys.require_off("amsgrad", "AMSGrad")
    keys.require_off("maximize", "raising the loss")
    keys.ignore(reasons.KERNELS, "foreach", "fused", "capturable")
    if top.is_section("lr_scheduler"):
        _schedule(schedule, lr, decay)
    else:
        top.put("optimizer.schedule", "constant", "lr_scheduler")
        top.put("optimizer.warmup_steps", 0, "lr_scheduler")


def _schedule(keys: Keys, lr: float, decay: float) -> None:
    def share(factor: float) -> float:
        return float(f"{lr * factor:.12g}")

    keys.put("optimizer.lr", keys.take("max_lr", float), "max_lr")
    keys.put("optimizer.schedule", style := keys.choice("lr_decay_style", _SCHEDULES, "cosine"), "lr_decay_style")
    warmup = keys.count("lr_warmup_steps", least=0)
    keys.put("optimizer.warmup_steps", 1000 if warmup is None else warmup, "lr_warmup_steps")
    keys.put("optimizer.warmup_fraction", 0.1 if warmup is None else None, "lr_warmup_steps")
    keys.put("optimizer.start_lr", keys.take("init_lr", float, share(0.1)), "init_lr")
    if style == "constant":
        keys.ignore("the schedule is constant", "min_lr", "lr_decay_steps")
    else:
        keys.put("optimizer.min_lr", keys.take("min_lr", float, share(0.01)), "min_lr")
        keys.put("optimizer.decay_steps", keys.count("lr_decay_steps"), "lr_decay_steps")
    if style != "wsd":
        keys.ignore("the schedule is not WSD", "wsd_decay_steps", "lr_wsd_decay_style")
    else:
        keys.put("optimizer.cooldown_steps", cooldown := keys.count("wsd_decay_steps"), "wsd_decay_steps")
        keys.require_off("lr_wsd_decay_style", "a final decay that is not linear", "linear")
        if cooldown is None:
            keys.refuse("wsd_decay_steps", "is required for WSD")

    first, last = keys.take("start_wd", float, decay), keys.take("end_wd", float, decay)
    if first != last:
        keys.lacks("end_wd" if keys.has("end_wd") else "start_wd", "a weight decay that changes")
    keys.put("optimizer.weight_decay", last if last != decay else None, "end_wd")
    keys.ignore("the weight decay is constant", "wd_incr_style", "wd_incr_steps")
    resuming = ("use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    keys.ignore("a resume with another schedule needs --accept-changes", *resuming)


def _loss(keys: Keys) -> None:
    if kind_of(keys, "loss"):
        keys.require_off("reduction", "another loss than the mean over a step's targets", "sum")
        keys.require_off("ignore_index", "another mark for tokens that are no targets", -100)
        keys.require_off("logit_softcapping", "a cap that is not the model's own", 0.0)
        keys.ignore(reasons.KERNELS, "chunk_len", "compile", "fp32_upcast", "tp_group")
