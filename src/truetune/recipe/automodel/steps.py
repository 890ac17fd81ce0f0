"""`step_scheduler`, the loaders and `packed_sequence`: what a step holds, and how many there are."""

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.ledger import Keys
from truetune.recipe.automodel.targets import kind_of

_LOADING = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def translate_batch(top: Keys) -> int:
    """Returns the tokens of a pack, or 0."""
    steps, loader, pack = (
        top.section("step_scheduler"),
        top.section("dataloader"),
        _pack(top.section("packed_sequence")),
    )
    if steps.take("grad_acc_steps") is not None:
        steps.refuse(
            "grad_acc_steps",
            "is of an early Automodel, and makes a step grow with the number of ranks. In its place, set "
            "local_batch_size to dataloader.batch_size, and global_batch_size to the product of "
            "dataloader.batch_size, grad_acc_steps and the data-parallel size",
        )
    rows, local = steps.count("global_batch_size", 32), steps.count("local_batch_size", 1)
    # The number of passes in a step follows from `local`, whatever the loader puts into each.
    loaded = loader.count("batch_size", local)
    if rows * loaded % local:
        loader.refuse("batch_size", "makes a step of no whole number of rows. Remove it")
    rows = max(1, rows * loaded // local)
    if pack:
        steps.put("train.batch_tokens", rows * pack, "global_batch_size")
        top.put("train.pack_tokens", pack, "packed_sequence.packed_sequence_size")
        steps.put("train.micro_batch_tokens", loaded * pack, "local_batch_size")
    else:
        steps.put("train.batch_size", rows, "global_batch_size")
        if loaded == local:
            steps.ignore(reasons.BATCHING, "local_batch_size")

    loader.put("data.shuffle", loader.take("shuffle", bool), "shuffle")
    if loader.take("drop_last", bool):
        top.ledger.differ("dataloader.drop_last drops nothing: an epoch's last samples are a short step.")
    _loader(loader)
    for name in (name for name in top.unread() if name.startswith("validation_dataloader")):
        _loader(own := top.section(name))
        own.ignore("every validation sample is scored once", "batch_size", "shuffle", "drop_last")
    return pack


def translate_length(steps: Keys, has_validation: bool, is_saving: bool) -> None:
    epochs, most = steps.count("num_epochs"), steps.count("max_steps")
    if epochs is None and most and steps.has("num_epochs"):
        steps.put("train.steps", most, "max_steps")
    else:
        steps.put("train.epochs", epochs or 10, "num_epochs")
        steps.put("train.step_limit", most, "max_steps")

    saves = steps.count("ckpt_every_steps", None if steps.has("ckpt_every_steps") else 100)
    steps.put("checkpoint.every", saves if is_saving else None, "ckpt_every_steps")
    if not is_saving and (steps.has("val_every_steps") or not has_validation):
        steps.ignore("checkpoint.enabled is false", "ckpt_every_steps")
    if has_validation:  # they also validate whenever they would save
        steps.put("train.validate_every", steps.count("val_every_steps", saves), "val_every_steps")
    else:
        steps.ignore("there is no validation data", "val_every_steps")
    for name in ("start_step", "start_epoch"):
        steps.require_off(name, "a run that begins in the middle", 0)
    steps.ignore(reasons.SAVING, "save_checkpoint_every_epoch", "preemption_signal")
    steps.ignore(reasons.LOGGING, "log_remote_every_steps", "loss_average_window_steps")
    steps.ignore("validation has its own interval", "validate_on_checkpoint")
    steps.ignore(reasons.KERNELS, "gc_every_steps")


def _pack(keys: Keys) -> int:
    if not (size := keys.count("packed_sequence_size", 0, least=0)):
        keys.ignore("packed_sequence_size is 0", "packing_strategy", "max_packs", "prepacked")
    else:
        if keys.choice("packing_strategy", {"thd": False, "neat": True}):
            keys.ledger.differ("Packs are filled in order, so they hold a little less than under `neat`.")
        keys.require_off("max_packs", "a limit in packs rather than in rows", None)
        keys.require_off("prepacked", "data that is packed already")
    keys.ignore(reasons.UNREAD, "split_across_pack")
    keys.ignore(reasons.KERNELS, "num_proc")
    return size


def _loader(keys: Keys) -> None:
    if kind_of(keys, "loader") is None:
        return
    if not keys.is_section("collate_fn"):
        kind_of(keys, "collater", name="collate_fn")
    elif kind_of(collater := keys.section("collate_fn"), "collater"):
        collater.ignore(reasons.BATCHING, "pad_seq_len_divisible")
    keys.ignore(reasons.KERNELS, *_LOADING)
